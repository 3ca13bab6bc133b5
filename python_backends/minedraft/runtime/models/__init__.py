"""Forward passes of language models over a packed batch."""
