"""From logits to tokens, the same way in both workers."""
