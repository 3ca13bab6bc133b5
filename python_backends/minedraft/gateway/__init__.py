"""The OpenAI-compatible API. It translates requests for `minedraft_client`, and generates nothing itself."""
