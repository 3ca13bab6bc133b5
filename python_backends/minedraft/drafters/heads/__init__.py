"""Draft heads: small networks that take the target's hidden states as input."""
