"""The GPU kernels, in the Triton kernel language that comes with CUDA and ROCm builds of torch."""
