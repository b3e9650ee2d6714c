"""Draft a run's files, and publish them."""
