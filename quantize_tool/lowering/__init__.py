"""From a quantized model to frozen, fused layers."""
