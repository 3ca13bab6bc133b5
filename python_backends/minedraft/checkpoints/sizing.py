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
_GPU_POOL_TOKENS = 1 << 21  # a small drafter would otherwise get more blocks than are worth keeping accounts of
# For what a worker cannot measure on a card that it shares: CUDA contexts, and the other's passes.
_SHARED_GPU_BYTES = 3_000_000_000


@dataclass(frozen=True)
class PoolSize:
    max_model_len: int
    num_blocks: int


@dataclass(frozen=True)
class GpuMemory:
    """Bytes, once a worker's weights are loaded."""

    total: int
    free: int
    held: int  # by this worker
    working: int  # what its largest pass and its graphs will take


@dataclass(frozen=True)
class Footprint:
    """Of a worker on one of its devices."""

    weight_bytes: int
    token_bytes: int


def weight_dtype(settings: WorkerSettings, architecture: Architecture) -> str:
    return architecture.dtype if settings.dtype == "auto" else settings.dtype


def kv_dtype(settings: WorkerSettings, architecture: Architecture) -> str:
    return "bfloat16" if settings.dtype == "int8" else weight_dtype(settings, architecture)


def weight_bytes(settings: WorkerSettings, architecture: Architecture, folder: Path) -> int:
    stored = sum(file.stat().st_size for file in weight_files(folder))
    if architecture.quantisation:
        return stored
    return stored * DTYPE_BYTES[weight_dtype(settings, architecture)] // DTYPE_BYTES[architecture.dtype]


def token_bytes(settings: WorkerSettings, architecture: Architecture) -> int:
    """Of KV, on each rank."""
    values = sum(layer.width for layer in architecture.layers) // settings.tensor_parallel_size
    return values * DTYPE_BYTES[kv_dtype(settings, architecture)]


def check_weights_fit(settings: WorkerSettings, device: str, needed: int, free: int, total: int) -> None:
    allowed = min(free, int(total * settings.gpu_memory_utilization))
    if needed > allowed:
        raise StartupError(
            f"'{settings.model}' does not fit on {device}: its weights there take {gigabytes(needed)}, and it may use "
            f"{gigabytes(allowed)} ({gigabytes(free)} of {gigabytes(total)} is free, and --gpu-memory-utilization is "
            f"{settings.gpu_memory_utilization}). Raise --tensor-parallel-size, or choose a smaller or quantised model."
        )


def gpu_room(settings: WorkerSettings, memory: GpuMemory, own_token_bytes: int, neighbour: Footprint | None) -> int:
    """Bytes for the pool."""
    if neighbour is None:
        return max(0, memory.free - int(memory.total * (1 - settings.gpu_memory_utilization)) - memory.working)
    # The two load at the same time, so free memory may or may not count the other yet. Each takes
    # the share that gives both pools the same number of tokens.
    taken = memory.held + memory.working + neighbour.weight_bytes + _SHARED_GPU_BYTES
    share = own_token_bytes / (own_token_bytes + neighbour.token_bytes)
    return max(
        0, min(int((memory.total * settings.gpu_memory_utilization - taken) * share), memory.free - memory.working)
    )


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
    """`free_bytes` is what a CPU has left beside the weights, or a GPU's `gpu_room`."""
    length = context_length(settings, architecture, drafting=drafting)
    size, each = settings.block_size, settings.block_size * token_bytes(settings, architecture)
    one_request = -(-length // size)
    if settings.num_kv_blocks:
        blocks = settings.num_kv_blocks
    else:
        if settings.device.startswith("cpu"):
            # The other worker may be sizing its pool from the same memory.
            blocks = int(free_bytes * (0.2 if drafting else 0.6)) // each
            most = min(_CPU_POOL_BYTES // each, _CPU_POOL_TOKENS // size)
        else:
            blocks, most = free_bytes // each, _GPU_POOL_TOKENS // size
        blocks = min(blocks, max(one_request, most))
        if not drafting:
            # A context that the user chose must fit; the model's own may shrink.
            blocks = max(blocks, one_request if settings.max_model_len else min(one_request, -(-256 // size)))
    if not blocks or blocks * each > free_bytes:
        on_gpu = "" if settings.device.startswith("cpu") else ", or raise --gpu-memory-utilization"
        raise StartupError(
            f"Too little memory for the KV pool of '{settings.model}': it needs {gigabytes(max(1, blocks) * each)} and "
            f"{gigabytes(free_bytes)} is free. Lower --max-model-len or --num-kv-blocks{on_gpu}."
        )
    return PoolSize(min(length, blocks * size), blocks)
