"""The plan for each layer, and the model rewritten with quantizers."""
