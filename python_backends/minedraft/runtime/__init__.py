"""Runs a model over a packed batch, with a paged KV cache."""
