from minedraft.serving.orchestrator import OrchestratorModel as TritonPythonModel  # noqa: F401
