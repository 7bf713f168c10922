"""The audit of several tags for each image. Its unit is the pair of an image and a tag."""
