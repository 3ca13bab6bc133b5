"""Writes a model repository from settings, and starts and supervises a tritonserver for it."""
