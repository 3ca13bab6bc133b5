"""Chooses the mode and the number of drafts from measured costs and acceptance rates."""
