"""Images through a network. Nothing here imports torch."""
