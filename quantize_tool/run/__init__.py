"""The clock, the saved state and the processes of a run."""
