"""Rerankers, taggers, question answering and detectors, scored as their users score them."""
