"""The settings of the three models, and their form as the `parameters` of a config.pbtxt."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from minedraft.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_VERSION = 1

Positive = Annotated[int, msgspec.Meta(ge=1)]
DraftCount = Annotated[int, msgspec.Meta(ge=0, le=32)]
ModeName = Literal["auto", "plain", "sequential", "parallel", "ahead"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16", "int8"]


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str
    revision: str | None = None
    hf_overrides: dict[str, Any] = {}
    dtype: DtypeName = "auto"
    device: str = "cpu"
    max_model_len: Positive | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 16
    num_kv_blocks: Positive | None = None


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    mode: ModeName = "auto"
    num_speculative_tokens: DraftCount = 5
    extra_draft_tokens: DraftCount = 0
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive | None = None
    enable_prefix_caching: bool = True
    served_model_name: str | None = None
    use_drafter: bool = True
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


Settings = TypeVar("Settings", WorkerSettings, EngineSettings)


def validated(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"Bad setting: {str(error).replace('$.', '')}.") from None


def to_parameters(settings: WorkerSettings | EngineSettings) -> dict[str, str]:
    values = {"format_version": FORMAT_VERSION, **msgspec.structs.asdict(settings)}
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
    if "hf_overrides" in values:
        try:
            values["hf_overrides"] = json.loads(values["hf_overrides"])
        except ValueError as error:
            raise StartupError(f"Bad setting: hf_overrides is not JSON ({error}).") from None
    return validated(kind, values)
