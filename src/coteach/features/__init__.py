"""Frozen features: a backbone's output for each image, computed once."""
