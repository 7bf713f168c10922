"""Formats results: the terminal summary, the HTML report, and comparison tables."""
