"""Checks that what release 7db1195 offered still works. `make_references.py` records what it offered."""
