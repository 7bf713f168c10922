"""A project's review decisions: their log, which of them apply to a data set, and their tables."""
