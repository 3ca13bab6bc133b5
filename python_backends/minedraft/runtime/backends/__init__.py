"""Implementations of each operation: plain torch, native CPU kernels and GPU kernels."""
