"""Rewrites of a LayerGraph, one in each file. None changes what the network computes."""
