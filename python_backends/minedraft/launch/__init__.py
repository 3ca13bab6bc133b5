"""From settings to a model repository and a running tritonserver."""
