"""Finding models and reading what they need, without loading their weights."""
