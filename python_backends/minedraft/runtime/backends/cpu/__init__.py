"""The CPU kernels: their C source, their build and their bindings."""
