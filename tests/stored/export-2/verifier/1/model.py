from minedraft.serving.worker import VerifierModel as TritonPythonModel  # noqa: F401
