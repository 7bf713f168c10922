"""The Python interface: one module for each entry point."""
