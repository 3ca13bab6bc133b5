from minedraft.serving.preprocess import PreprocessModel as TritonPythonModel  # noqa: F401
