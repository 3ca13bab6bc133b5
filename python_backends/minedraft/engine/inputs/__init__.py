"""Validates, tokenizes and admits requests."""
