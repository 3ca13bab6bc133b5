"""Running a model over a packed batch with paged KV."""
