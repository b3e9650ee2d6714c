"""How weights and layers are stored."""
