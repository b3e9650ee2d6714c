"""The kinds of file that a model is exported as: one folder each, and what they share."""
