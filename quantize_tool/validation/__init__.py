"""Check an exported file against the PyTorch model."""
