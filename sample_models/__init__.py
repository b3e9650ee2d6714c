"""Small float models, written as any PyTorch user would, to try the tool on."""
