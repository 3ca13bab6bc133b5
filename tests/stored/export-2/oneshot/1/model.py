from minedraft.serving.oneshot import OneshotModel as TritonPythonModel  # noqa: F401
