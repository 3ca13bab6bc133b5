from minedraft.serving.worker import DrafterModel as TritonPythonModel  # noqa: F401
