"""The public calls, and those behind the other commands."""
