"""Results as people read them: the summary, the report page, and comparison tables."""
