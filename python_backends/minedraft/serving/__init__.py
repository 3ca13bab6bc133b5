"""The Python models that run inside Triton. Only this package imports triton_python_backend_utils.

Exported model repositories import `orchestrator`, `worker`, `oneshot`, `preprocess` and `reloader`, so those modules
and their classes cannot move.
"""
