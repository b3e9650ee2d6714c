"""A quantized model to an ONNX file with packed weights."""
