"""Calibration, fine-tuning, distillation and the search for a precision that meets a budget."""
