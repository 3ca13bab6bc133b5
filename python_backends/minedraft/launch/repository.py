"""Writes a model repository: a copy of model_repository/, with a deployment's settings and devices in its configs."""

import shutil
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from minedraft.errors import StartupError
from minedraft.machine import Device
from minedraft.runtime.gpu_driver import is_rocm
from minedraft.settings import (
    DEFAULT_TRITON_MODEL_NAME,
    Deployment,
    EngineSettings,
    WorkerSettings,
    to_parameters,
    triton_model,
)

_PACKAGE = Path(__file__).resolve().parents[1]
_HIDDEN_STATE_POOL_BYTES = 1 << 30


def template_repository() -> Path:
    packaged = _PACKAGE / "_model_repository"  # where a wheel installs it
    return packaged if packaged.is_dir() else _PACKAGE.parents[1] / "model_repository"


def read_config(path: Path) -> Any:
    return text_format.Parse(path.read_text("utf-8"), model_config_pb2.ModelConfig())


def write_repository(deployment: Deployment, folder: Path, *, gpu_instances: bool = True) -> None:
    """Writes the deployment's models. Those with a name of their own may join other models in `folder`.

    Without `gpu_instances`, no model is a KIND_GPU instance, which needs a GPU that Triton itself can use.
    """
    name = deployment.engine.triton_model_name
    roles = [each.name for each in sorted(template_repository().iterdir()) if (each / "config.pbtxt").is_file()]
    if folder.exists() and (not folder.is_dir() or (name == DEFAULT_TRITON_MODEL_NAME and any(folder.iterdir()))):
        raise StartupError(
            f"'{folder}' exists and is not an empty folder. Remove it or choose another. "
            "To add a deployment to a repository, give it a --triton-model-name."
        )
    for taken in filter(Path.exists, (folder / triton_model(name, role) for role in roles)):
        raise StartupError(f"'{taken}' exists. Remove it, or choose another folder or --triton-model-name.")
    settings = {"orchestrator": deployment.engine, "verifier": deployment.verifier, "drafter": deployment.drafter}
    try:
        for role in (role for role in roles if role != "drafter" or deployment.drafter):
            model = folder / triton_model(name, role)
            _copy_model(template_repository() / role, model)
            if own := settings.get(role):
                _configure(model / "config.pbtxt", own, gpu_instances)
            if name != DEFAULT_TRITON_MODEL_NAME:
                _rename(model / "config.pbtxt", name)
    except OSError as error:
        raise StartupError(f"Cannot write '{folder}': {error.strerror}.") from None


def server_flags(deployment: Deployment) -> list[str]:
    """The tritonserver flags that a deployment needs. Explicit model control lets a lost worker be reloaded."""
    return ["--model-control-mode=explicit", "--load-model=*", *_pool_flags(deployment)]


def _pool_flags(deployment: Deployment) -> list[str]:
    """Enlarges the pool through which Triton passes GPU tensors, if a head needs the verifier's hidden states.

    Those outgrow the default pool, and Triton would then allocate GPU memory for each call.
    """
    verifier, drafter = deployment.verifier, deployment.drafter
    if drafter is None or drafter.method in ("draft_model", "ngram") or verifier.transport == "host":
        return []
    device = Device.parse(verifier.device)
    return (
        [f"--cuda-memory-pool-byte-size={device.indices[0]}:{_HIDDEN_STATE_POOL_BYTES}"]
        if device.kind == "cuda"
        else []
    )


def _configure(path: Path, settings: EngineSettings | WorkerSettings, gpu_instances: bool) -> None:
    config = read_config(path)
    parameters = to_parameters(settings)
    if isinstance(settings, WorkerSettings):
        device, group = Device.parse(settings.device), config.instance_group[0]
        on_gpu = device.kind == "cuda"
        gpu_instance = on_gpu and len(device.indices) == 1 and gpu_instances and not is_rocm()
        # KIND_MODEL leaves the devices to the model, and takes no list of them.
        group.kind = group.KIND_GPU if gpu_instance else group.KIND_MODEL if on_gpu else group.KIND_CPU
        group.gpus[:] = device.indices if gpu_instance else ()
        parameters["FORCE_CPU_ONLY_INPUT_TENSORS"] = "no" if on_gpu and settings.transport == "device" else "yes"
        if gpu_instance:
            del parameters["device"]  # the worker reads it from the instance group
    config.parameters.clear()
    for name, value in parameters.items():
        config.parameters[name].string_value = value
    _write_config(path, config)


def _copy_model(source: Path, destination: Path) -> None:
    # Not copytree: it would copy the modes of a read-only installation.
    for file in filter(Path.is_file, source.rglob("*")):
        relative = file.relative_to(source)
        if not {"configs", "__pycache__"}.intersection(relative.parts):
            (destination / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination / relative)


def _rename(path: Path, name: str) -> None:
    """Changes the model's name, and those of the models that it calls, for an orchestrator called `name`."""
    config = read_config(path)
    if config.name == "oneshot":
        config.parameters["triton_model_name"].string_value = name
    config.name = triton_model(name, config.name)
    for step in config.ensemble_scheduling.step:
        step.model_name = triton_model(name, step.model_name)
    _write_config(path, config)


def _write_config(path: Path, config: Any) -> None:
    path.write_text(text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True), "utf-8")
