"""The verifier and the drafter: a model, a KV pool, and no state about requests."""
