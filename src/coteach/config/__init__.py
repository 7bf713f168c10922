"""Settings, recipes and limits. Importing this package loads no numerical library."""
