"""The plan for a size or a budget."""
