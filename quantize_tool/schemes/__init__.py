"""Estimators, quantizers and presets: pure maths on a tensor."""
