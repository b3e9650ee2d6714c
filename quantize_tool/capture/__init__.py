"""From a module to FX graphs, and the weights that they use."""
