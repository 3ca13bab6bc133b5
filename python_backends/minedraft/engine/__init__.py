"""The engine: the continuous-batching loop, and everything between a request and its tokens."""
