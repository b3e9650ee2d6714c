"""The public calls, and the jobs behind the commands."""
