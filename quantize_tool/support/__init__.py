"""Errors, atomic files, seeding, sizes and batches."""
