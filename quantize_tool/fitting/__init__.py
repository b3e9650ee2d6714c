"""The gradient-free fit, synthetic inputs and the choice of widths."""
