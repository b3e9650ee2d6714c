"""What a model's outputs mean: their losses and their measures. Each task is one file here."""
