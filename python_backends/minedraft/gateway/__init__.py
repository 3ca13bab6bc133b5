"""The OpenAI API over `minedraft_client`. It translates, and leaves all generation to the server."""
