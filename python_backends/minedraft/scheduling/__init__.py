"""Who computes what in each step. No tensors and no Triton."""
