"""The verifier and the drafter. Each holds a model, its KV cache, and the state of the running requests."""
