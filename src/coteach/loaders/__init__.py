"""The input pipeline: batches of features or of images, on the device."""
