"""The run directory: its files, how they are published, and how they are read back."""
