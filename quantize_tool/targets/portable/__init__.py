"""The default target: our own node for each layer, which any onnxruntime can run."""
