"""Model files and model names, turned into float32 modules on the CPU."""
