"""Calls the workers through BLS, and reloads a worker that crashes or hangs."""
