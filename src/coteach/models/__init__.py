"""Networks, and their conversion to ONNX."""
