"""Hugging Face folders and sentence heads."""
