"""Reading what users bring: images, directories and tables. Nothing here imports torch."""
