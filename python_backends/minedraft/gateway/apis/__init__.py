"""Each API's request bodies and response formats."""
