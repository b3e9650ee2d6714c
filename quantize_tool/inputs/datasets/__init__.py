"""Data files and folders, turned into rows and batches."""
