"""The settings of the three models, and their form as the `parameters` of a config.pbtxt."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from minedraft.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_VERSION = 1
OWNER_KEY_VARIABLE = "MINEDRAFT_OWNER_KEY"  # by which an orchestrator knows the process that started its server

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
DraftCount = Annotated[int, msgspec.Meta(ge=0, le=32)]
ModeName = Literal["auto", "plain", "sequential", "parallel", "ahead"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16", "int8"]
MethodName = Literal["auto", "draft_model", "ngram", "eagle", "eagle3", "mtp", "dflash", "dspark"]

# On a CPU a larger pass is no faster for each token, and running streams would wait for it.
_CPU_PASS_TOKENS = 128
_GPU_PASS_TOKENS = 4096


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str
    revision: str | None = None
    hf_overrides: dict[str, Any] = {}
    dtype: DtypeName = "auto"
    device: str = "cpu"
    max_model_len: Positive | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 16
    num_kv_blocks: Positive | None = None
    tensor_parallel_size: Positive = 1
    rank_python: str | None = None  # the interpreter of the further ranks
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.9
    enforce_eager: bool = False
    transport: Literal["device", "host"] = "device"
    # The most that the orchestrator asks for. They size the graphs and a GPU's working memory.
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=0, le=65)] = 6
    method: MethodName = "auto"
    prompt_lookup_min: Positive = 2
    prompt_lookup_max: Positive = 8
    # The other worker, if the two share a GPU or the drafter feeds on the target.
    partner: "WorkerSettings | None" = None

    def __post_init__(self) -> None:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min cannot exceed prompt_lookup_max")


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    mode: ModeName = "auto"
    num_speculative_tokens: DraftCount = 5
    extra_draft_tokens: DraftCount = 0
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive | None = None
    enable_prefix_caching: bool = True
    served_model_name: str | None = None
    use_drafter: bool = True
    max_queued_requests: Annotated[int, msgspec.Meta(ge=0)] = 1024
    max_queued_tokens: Positive = 1 << 21
    max_prompt_bytes: Positive | None = None
    request_timeout: Seconds = 3600.0
    worker_timeout: Seconds = 60.0
    bench_controls: bool = False

    def __post_init__(self) -> None:
        if self.max_num_batched_tokens is not None and self.max_num_batched_tokens < self.max_num_seqs:
            raise ValueError(
                f"max_num_batched_tokens ({self.max_num_batched_tokens}) must be at least "
                f"max_num_seqs ({self.max_num_seqs}), since every running request needs a token in a pass"
            )
        if not self.use_drafter and self.mode not in ("auto", "plain"):
            raise ValueError(f"mode '{self.mode}' needs a drafter; name one with --draft-model")


class Deployment(msgspec.Struct, frozen=True):
    """Everything that decides a model repository."""

    engine: EngineSettings
    verifier: WorkerSettings
    drafter: WorkerSettings | None
    k_given: bool = True  # otherwise a drafter that makes a block at a time sets it


Settings = TypeVar("Settings", WorkerSettings, EngineSettings)


def check_mode(mode: str, method: str) -> None:
    if mode == "ahead" and method not in ("auto", "draft_model", "ngram"):
        raise StartupError(
            f"Mode 'ahead' cannot suit {method}: such a head needs the target's hidden states for a round's tokens "
            "before it can draft the next round. Use sequential, parallel or auto."
        )


def pass_tokens(settings: WorkerSettings | EngineSettings, device: str) -> int:
    """The most tokens in a pass."""
    usual = _CPU_PASS_TOKENS if device.startswith("cpu") else _GPU_PASS_TOKENS
    return settings.max_num_batched_tokens or max(usual, 2 * settings.max_num_seqs)


def validated(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"Bad setting: {str(error).replace('$.', '')}.") from None


def to_parameters(settings: WorkerSettings | EngineSettings) -> dict[str, str]:
    values = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(settings)}
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value not in (None, {})
    }


def from_parameters(kind: type[Settings], parameters: Mapping[str, str]) -> Settings:
    # Upper-case parameters are the Python backend's own.
    values: dict[str, Any] = {name: value for name, value in parameters.items() if not name.isupper()}
    version = values.pop("format_version", str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise StartupError(f"This model repository has format {version}; this release reads format {FORMAT_VERSION}.")
    for name in values.keys() & {"hf_overrides", "partner"}:
        try:
            values[name] = json.loads(values[name])
        except ValueError as error:
            raise StartupError(f"Bad setting: {name} is not JSON ({error}).") from None
    return validated(kind, values)
