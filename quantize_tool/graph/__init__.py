"""Capture a model as FX graphs, find its layers and put quantizers in."""
