"""The Triton models. Only this package imports triton_python_backend_utils."""
