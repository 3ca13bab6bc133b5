"""Commits sampled tokens to their requests, and detokenizes them."""
