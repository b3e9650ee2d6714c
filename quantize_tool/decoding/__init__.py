"""Greedy decoding, by the float model or by saved files alike."""
