"""The context length and the size of a worker's KV pool."""

from dataclasses import dataclass
from pathlib import Path

from minedraft.checkpoints.architecture import Architecture, refusal
from minedraft.checkpoints.hub import weight_files
from minedraft.errors import StartupError
from minedraft.machine import gigabytes
from minedraft.settings import WorkerSettings

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}
# More than a CPU can keep busy. Pages are committed only once they are used.
_CPU_POOL_BYTES = 4 << 30
_CPU_POOL_TOKENS = 1 << 18


@dataclass(frozen=True)
class PoolSize:
    max_model_len: int
    num_blocks: int


def weight_dtype(settings: WorkerSettings, architecture: Architecture) -> str:
    return architecture.dtype if settings.dtype == "auto" else settings.dtype


def kv_dtype(settings: WorkerSettings, architecture: Architecture) -> str:
    return "bfloat16" if settings.dtype == "int8" else weight_dtype(settings, architecture)


def weight_bytes(settings: WorkerSettings, architecture: Architecture, folder: Path) -> int:
    stored = sum(file.stat().st_size for file in weight_files(folder))
    return stored * DTYPE_BYTES[weight_dtype(settings, architecture)] // DTYPE_BYTES[architecture.dtype]


def block_bytes(settings: WorkerSettings, architecture: Architecture) -> int:
    values = 2 * len(architecture.windows) * architecture.kv_heads * architecture.head_dim * settings.block_size
    return values * DTYPE_BYTES[kv_dtype(settings, architecture)]


def context_length(settings: WorkerSettings, architecture: Architecture, *, drafting: bool) -> int:
    """The longest sequence to serve. A drafter may fall short of it: its requests go on without drafts."""
    length = settings.max_model_len or architecture.context
    exact, reason = architecture.exact_up_to or (length, "")
    if drafting:
        return min(length, architecture.context, exact)
    if length > architecture.context:
        raise StartupError(
            f"--max-model-len {length} is beyond the {architecture.context} positions of '{settings.model}'."
        )
    if length > exact:
        raise refusal(settings.model, f"{reason} past {exact} tokens; pass --max-model-len {exact}")
    if settings.num_kv_blocks and settings.num_kv_blocks * settings.block_size < length:
        raise StartupError(
            f"The KV pool is too small for one request: {settings.num_kv_blocks} blocks of {settings.block_size} hold "
            f"{settings.num_kv_blocks * settings.block_size} tokens and the context is {length}. "
            "Raise --num-kv-blocks or lower --max-model-len."
        )
    return length


def size_pool(settings: WorkerSettings, architecture: Architecture, free_bytes: int, *, drafting: bool) -> PoolSize:
    """`free_bytes` is what the device has left beside the weights."""
    length = context_length(settings, architecture, drafting=drafting)
    size, each = settings.block_size, block_bytes(settings, architecture)
    one_request = -(-length // size)
    if settings.num_kv_blocks:
        blocks = settings.num_kv_blocks
    else:
        # The other worker may be sizing its pool from the same memory.
        blocks = int(free_bytes * (0.2 if drafting else 0.6)) // each
        if settings.device.startswith("cpu"):
            blocks = min(blocks, max(one_request, min(_CPU_POOL_BYTES // each, _CPU_POOL_TOKENS // size)))
        if not drafting:
            # A context that the user chose must fit; the model's own may shrink.
            blocks = max(blocks, one_request if settings.max_model_len else min(one_request, -(-256 // size)))
    if not blocks or blocks * each > free_bytes:
        raise StartupError(
            f"Too little memory for the KV pool of '{settings.model}': it needs {gigabytes(blocks * each)} and "
            f"{gigabytes(free_bytes)} is free. Lower --max-model-len or --num-kv-blocks."
        )
    return PoolSize(min(length, blocks * size), blocks)
