"""Trains draft heads by distillation from a target's own answers."""
