"""Converts Triton's requests for the engine, and sends its outputs and metrics back."""
