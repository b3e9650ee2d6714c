"""The gradient-free fit, and synthetic inputs for it."""
