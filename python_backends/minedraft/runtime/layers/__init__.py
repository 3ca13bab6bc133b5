"""Layers that the target models and the draft heads share."""
