"""The entry points of a model that generates, as Optimum and transformers.js call them."""
