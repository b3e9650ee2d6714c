"""What a model's outputs mean: their losses and their measures."""
