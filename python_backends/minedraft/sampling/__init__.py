"""From logits to tokens. The verifier and the drafter use the same sampler."""
