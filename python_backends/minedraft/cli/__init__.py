"""The minedraft command."""
