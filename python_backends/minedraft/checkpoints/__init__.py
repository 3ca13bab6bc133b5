"""Finds checkpoints and reads their configs, without loading their weights."""
