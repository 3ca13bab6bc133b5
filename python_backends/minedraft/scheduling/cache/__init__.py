"""KV cache allocation and prefix caching."""
