"""The settings of the orchestrator, verifier and drafter, and their form as `parameters` in a config.pbtxt.

Exported model repositories store the field names, so those must not change.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from minedraft.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TRITON_MODEL_NAME = "orchestrator"
FORMAT_VERSION = 1
OWNER_KEY_VARIABLE = "MINEDRAFT_OWNER_KEY"  # holds the key that authenticates the launcher to the orchestrator
DRAFT_VOCABULARY_REFUSAL = "--draft-vocab-size is for an int8 or int4 draft model on the CPU."

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
DraftCount = Annotated[int, msgspec.Meta(ge=0, le=32)]
ModeName = Literal["auto", "plain", "sequential", "parallel", "ahead"]
DtypeName = Literal[
    "auto", "float32", "bfloat16", "float16", "int8", "int4"
]  # the last two are a drafter's quantization
QuantizationName = Literal["int8", "int4"]
AttentionBackendName = Literal["triton", "flash_attn", "flashinfer"]
SchedulingPolicyName = Literal["fcfs", "priority"]
MethodName = Literal["auto", "draft_model", "ngram", "eagle", "eagle3", "mtp", "dflash", "dspark"]

# On a CPU, a larger forward pass is no faster per token, and it delays the requests that are decoding.
_CPU_MAX_BATCHED_TOKENS = 128
_GPU_MAX_BATCHED_TOKENS = 4096
_JSON_PARAMETERS = {"hf_overrides", "lora_modules", "partner", "default_sampling", "default_chat_template_kwargs"}


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of the verifier or the drafter."""

    model: str
    revision: str | None = None
    download_dir: str | None = None  # in place of Hugging Face's cache
    hf_overrides: dict[str, Any] = {}
    lora_modules: dict[str, str] = {}  # the verifier's adapters: each one's folder or hub id, by its name
    max_lora_rank: Positive | None = None
    dtype: DtypeName = "auto"
    quantization: QuantizationName | None = None
    vocab_size: Positive | None = None  # a quantised draft model proposes only the token ids below this
    device: str = "cpu"
    max_model_len: Positive | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 16
    num_kv_blocks: Positive | None = None
    tensor_parallel_size: Positive = 1
    rank_python: str | None = None  # the Python interpreter for tensor-parallel ranks above 0
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.9
    enforce_eager: bool = False
    batch_invariant: bool = True  # on a GPU: whether a token's logits must not depend on the rest of its pass
    attention_backend: AttentionBackendName = "triton"  # on a GPU
    transport: Literal["device", "host"] = "device"
    # The next three bound the orchestrator's calls. They size the CUDA graphs and the GPU's activation memory.
    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=0, le=65)] = 6
    method: MethodName = "auto"
    prompt_lookup_min: Positive = 2
    prompt_lookup_max: Positive = 8
    # The other worker's settings, if the two share a GPU or the drafter needs the target's hidden states.
    partner: "WorkerSettings | None" = None

    def __post_init__(self) -> None:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min cannot exceed prompt_lookup_max")
        if self.quantization and not self.device.startswith("cpu"):
            raise ValueError(
                "--quantization runs only on a CPU; pass --target-device cpu, or serve a checkpoint that is quantised"
            )
        if self.batch_invariant and self.attention_backend != "triton":
            raise ValueError(
                f"attention backend '{self.attention_backend}' is not batch-invariant, so it needs --no-batch-invariant"
            )


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of the orchestrator."""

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
    triton_model_name: str = DEFAULT_TRITON_MODEL_NAME
    scheduling_policy: SchedulingPolicyName = "fcfs"
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None  # seeds the seeds of requests that bring none
    # Values for the sampling parameters that a request leaves out, by their names in a request.
    default_sampling: dict[str, Any] = {}
    max_output_tokens: Positive | None = None  # a larger `max_tokens` is lowered to this
    tokenizer: str | None = None  # a hub id or a folder, if not the target's own
    tokenizer_revision: str | None = None
    chat_template: str | None = None  # Jinja source, in place of the tokenizer's
    default_chat_template_kwargs: dict[str, Any] = {}

    def __post_init__(self) -> None:
        # The name becomes a folder's, and Triton passes that path to bash without quotes.
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.triton_model_name, re.ASCII):
            raise ValueError("--triton-model-name must be at most 100 ASCII letters, digits, '_', '.' and '-'")
        if self.max_num_batched_tokens is not None and self.max_num_batched_tokens < self.max_num_seqs:
            raise ValueError(
                f"max_num_batched_tokens ({self.max_num_batched_tokens}) must be at least "
                f"max_num_seqs ({self.max_num_seqs}), since every running request needs a token in a pass"
            )
        if not self.use_drafter and self.mode not in ("auto", "plain"):
            raise ValueError(f"mode '{self.mode}' needs a drafter; name one with --draft-model")


class Deployment(msgspec.Struct, frozen=True):
    """All the settings needed to write a model repository."""

    engine: EngineSettings
    verifier: WorkerSettings
    drafter: WorkerSettings | None
    k_given: bool = True  # whether the user set k; if not, a DFlash or DSpark checkpoint supplies the default
    # `launch.preflight.resolve` applies or checks the rest, which need the checkpoint.
    generation_config: str = "vllm"
    generation_overrides: dict[str, Any] = {}
    stated_quantization: str | None = None  # vLLM's name for the checkpoint's own format, if the user gave one


Settings = TypeVar("Settings", WorkerSettings, EngineSettings)


def triton_model(name: str, role: str) -> str:
    """The name in Triton of the model with this role, such as verifier, if its orchestrator is called `name`."""
    return name if role == "orchestrator" else role if name == DEFAULT_TRITON_MODEL_NAME else f"{name}_{role}"


def check_mode(mode: str, method: str) -> None:
    """Raises if the drafting method cannot run in this mode."""
    if mode == "ahead" and method not in ("auto", "draft_model", "ngram"):
        raise StartupError(
            f"Mode 'ahead' cannot suit {method}: such a head needs the target's hidden states for a round's tokens "
            "before it can draft the next round. Use sequential, parallel or auto."
        )


def max_batched_tokens(settings: WorkerSettings | EngineSettings, device: str) -> int:
    """The maximum number of tokens in a forward pass: `max_num_batched_tokens`, or its default for the device."""
    default = _CPU_MAX_BATCHED_TOKENS if device.startswith("cpu") else _GPU_MAX_BATCHED_TOKENS
    return settings.max_num_batched_tokens or max(default, 2 * settings.max_num_seqs)


def parse_settings(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Builds settings from `values`, converting strings as needed. Raises a `StartupError` for a bad value."""
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"Bad setting: {str(error).replace('$.', '')}.") from None


def to_parameters(settings: WorkerSettings | EngineSettings) -> dict[str, str]:
    """Encodes settings as the `parameters` of a config.pbtxt."""
    values = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(settings)}
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value not in (None, {})
    }


def from_parameters(kind: type[Settings], parameters: Mapping[str, str]) -> Settings:
    """Decodes and validates the `parameters` of a config.pbtxt."""
    # Upper-case parameters belong to Triton's Python backend.
    values: dict[str, Any] = {name: value for name, value in parameters.items() if not name.isupper()}
    version = values.pop("format_version", str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise StartupError(f"This model repository has format {version}; this release reads format {FORMAT_VERSION}.")
    for name in values.keys() & _JSON_PARAMETERS:
        try:
            values[name] = json.loads(values[name])
        except ValueError as error:
            raise StartupError(f"Bad setting: {name} is not JSON ({error}).") from None
    return parse_settings(kind, values)
