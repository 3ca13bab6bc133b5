"""Readers of quantised weights. Each turns one format's tensors into a `StoredWeight`."""
