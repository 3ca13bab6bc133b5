"""Writes a model repository: the committed one, with a deployment's settings and devices."""

import shutil
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from minedraft.errors import StartupError
from minedraft.machine import Device
from minedraft.settings import Deployment, EngineSettings, WorkerSettings, to_parameters

_PACKAGE = Path(__file__).resolve().parents[1]
_FEATURE_POOL_BYTES = 1 << 30


def template_repository() -> Path:
    packaged = _PACKAGE / "_model_repository"  # a wheel's copy
    return packaged if packaged.is_dir() else _PACKAGE.parents[1] / "model_repository"


def read_config(path: Path) -> Any:
    return text_format.Parse(path.read_text(), model_config_pb2.ModelConfig())


def write_repository(deployment: Deployment, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StartupError(f"'{folder}' exists and is not an empty folder. Remove it or choose another.")
    skipped = ["configs", "__pycache__", *([] if deployment.drafter else ["drafter"])]
    try:
        # Not copytree: it would copy the modes of a read-only installation.
        for source in sorted(template_repository().rglob("*")):
            relative = source.relative_to(template_repository())
            if source.is_file() and not set(relative.parts) & set(skipped):
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / relative)
        for name, settings in (
            ("orchestrator", deployment.engine),
            ("verifier", deployment.verifier),
            ("drafter", deployment.drafter),
        ):
            if settings:
                _configure(folder / name / "config.pbtxt", settings)
    except OSError as error:
        raise StartupError(f"Cannot write '{folder}': {error.strerror}.") from None


def server_flags(deployment: Deployment) -> list[str]:
    """Only under explicit control can a lost worker be reloaded."""
    return ["--model-control-mode=explicit", "--load-model=*", *_pool_flags(deployment)]


def _pool_flags(deployment: Deployment) -> list[str]:
    """Features outgrow the pool through which Triton passes GPU tensors, and it would then allocate for each call."""
    verifier, drafter = deployment.verifier, deployment.drafter
    if drafter is None or drafter.method in ("draft_model", "ngram") or verifier.transport == "host":
        return []
    device = Device.parse(verifier.device)
    return [f"--cuda-memory-pool-byte-size={device.indices[0]}:{_FEATURE_POOL_BYTES}"] if device.kind == "cuda" else []


def _configure(path: Path, settings: EngineSettings | WorkerSettings) -> None:
    config = read_config(path)
    parameters = to_parameters(settings)
    if isinstance(settings, WorkerSettings):
        device, group = Device.parse(settings.device), config.instance_group[0]
        on_gpu = device.kind == "cuda"
        one_gpu = on_gpu and len(device.indices) == 1
        # KIND_MODEL leaves the devices to the model, and takes no list of them.
        group.kind = group.KIND_GPU if one_gpu else group.KIND_MODEL if on_gpu else group.KIND_CPU
        group.gpus[:] = device.indices if one_gpu else ()
        parameters["FORCE_CPU_ONLY_INPUT_TENSORS"] = "no" if on_gpu and settings.transport == "device" else "yes"
        if one_gpu:
            del parameters["device"]  # the instance group says it
    config.parameters.clear()
    for name, value in parameters.items():
        config.parameters[name].string_value = value
    path.write_text(text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True))
