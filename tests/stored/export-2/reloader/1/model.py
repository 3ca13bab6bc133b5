from minedraft.serving.reloader import ReloaderModel as TritonPythonModel  # noqa: F401
