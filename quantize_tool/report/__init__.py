"""Summaries and results, for the terminal, JSON and HTML."""
