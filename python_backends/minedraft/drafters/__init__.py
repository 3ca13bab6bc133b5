"""The drafting methods: a draft model, n-gram lookup, and draft heads."""
