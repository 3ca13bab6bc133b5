"""Drafting methods, one to a module."""
