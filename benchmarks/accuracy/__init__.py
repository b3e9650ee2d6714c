"""Accuracy against float, scored from the exported file in plain onnxruntime."""
