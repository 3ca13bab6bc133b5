"""Decides what each worker computes in each step. Nothing here touches a tensor or Triton."""
