"""Distilling a drafting head from a target's own answers."""
