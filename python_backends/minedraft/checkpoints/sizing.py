"""Chooses a worker's context length and the size of its KV cache."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from minedraft.checkpoints.architecture import Architecture, KVCacheSpec, refusal
from minedraft.errors import StartupError
from minedraft.machine import gigabytes
from minedraft.protocol import KVCacheGroup
from minedraft.settings import WorkerSettings, max_batched_tokens

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# An MoE router is small, and an error in it changes which experts run. `kv_b_proj` is cut into matrices for each head.
# `in_proj_a` and `in_proj_b` are small too, and an error in them stays in a recurrent state.
UNQUANTIZED_LAYERS = ("gate", "router", "shared_expert_gate", "kv_b_proj", "in_proj_a", "in_proj_b")
# int4 has more bits where a bit lowers the KL divergence most: the vocabulary, attention, and the last layer.
_VOCABULARY_LAYERS = ("embedding", "embed_tokens", "wte", "lm_head", "embed_out")
_ATTENTION_BLOCKS = {"self_attn", "linear_attn", "attn", "attention"}
# Upper limits, beyond what a CPU can keep busy. A page takes memory only once it is written.
_CPU_CACHE_BYTES = 4 << 30
_CPU_CACHE_TOKENS = 1 << 18
_GPU_CACHE_TOKENS = 1 << 21  # a small drafter would otherwise get more blocks than are worth tracking
# Reserved on a shared GPU for what a worker cannot measure: the CUDA contexts and the other worker's activations.
_SHARED_GPU_BYTES = 3_000_000_000
_STATE_SHARE = 0.5  # the most of a cache's memory that recurrent states take
_MIN_SAVED_STATES = 8
_MIN_UNDONE_DRAFTS = 4  # predicted outputs and grammars give drafts even without a drafter


@dataclass(frozen=True)
class CacheSize:
    max_model_len: int
    groups: tuple[KVCacheGroup, ...]  # full attention first, then the longest window, and recurrent states last

    @property
    def num_blocks(self) -> int:
        return self.groups[0].num_blocks


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's memory in bytes, once a worker's weights are loaded."""

    total: int
    free: int
    held: int  # by this worker
    working: int  # what its largest pass and its graphs will take


@dataclass(frozen=True)
class Footprint:
    """The memory that a worker takes on one of its devices: its weights, and its KV for each token."""

    weight_bytes: int
    token_bytes: int


def weight_dtype(settings: WorkerSettings, architecture: Architecture) -> str:
    """The dtype that the weights are read in, and that those which are not quantised keep."""
    if settings.dtype in ("int8", "int4"):
        return "bfloat16"
    return architecture.dtype if settings.dtype == "auto" else settings.dtype


def precision(settings: WorkerSettings, architecture: Architecture) -> str:
    """The name of the weights' format: the quantization, or else the dtype."""
    return settings.quantization or (architecture.dtype if settings.dtype == "auto" else settings.dtype)


def check_quantization(settings: WorkerSettings, architecture: Architecture) -> None:
    if settings.quantization and architecture.quantisation:
        raise StartupError(f"'{settings.model}' is quantised already; leave out --quantization.")


def kv_dtype(settings: WorkerSettings, architecture: Architecture) -> str:
    return weight_dtype(settings, architecture)


def drafter_precision(settings: WorkerSettings, *, native: bool) -> WorkerSettings:
    """Turns a drafter's dtype into a quantization, on the native CPU kernels. Neither can change the output."""
    if settings.dtype not in ("auto", "int8", "int4"):
        return settings if native else replace(settings, quantization=None)
    if not native:
        return replace(settings, dtype="auto", quantization=None)
    quantization = settings.quantization or ("int4" if settings.dtype == "int4" else "int8")
    return replace(settings, dtype="bfloat16", quantization=quantization)


def quantized_bits(settings: WorkerSettings, architecture: Architecture, layer: str) -> int:
    """The bits that --quantization gives a weight of `layer`, such as model.layers.3.mlp.up_proj."""
    parts = layer.split(".")
    if settings.quantization == "int8":
        return 8
    if parts[-1] in _VOCABULARY_LAYERS:
        return 6
    if _ATTENTION_BLOCKS.intersection(parts):
        return 5
    return 6 if str(len(architecture.layers) - 1) in parts else 4


def layer_token_bytes(settings: WorkerSettings, architecture: Architecture, layer: KVCacheSpec) -> int:
    """Returns the size of one token's KV in one layer, on each rank."""
    return layer.on_rank(settings.tensor_parallel_size).width * DTYPE_BYTES[kv_dtype(settings, architecture)]


def token_bytes(settings: WorkerSettings, architecture: Architecture) -> int:
    """Returns the size of one token's KV on each rank."""
    return sum(layer_token_bytes(settings, architecture, layer) for layer in architecture.layers)


def undoable_tokens(settings: WorkerSettings, *, drafting: bool) -> int:
    """Returns how many of a sequence's last tokens a recurrent layer can take back."""
    count = max(_MIN_UNDONE_DRAFTS, settings.num_speculative_tokens)
    # In `ahead` mode a drafter runs a second round of drafts before the first is verified.
    return 2 * count - 1 if drafting else count


def state_bytes(settings: WorkerSettings, architecture: Architecture, *, drafting: bool) -> int:
    """Returns the size of one sequence's recurrent state on each rank, with its log for undoing drafts."""
    value_bytes, num_tokens = (
        DTYPE_BYTES[kv_dtype(settings, architecture)],
        undoable_tokens(settings, drafting=drafting),
    )
    specs = (layer.on_rank(settings.tensor_parallel_size).recurrent for layer in architecture.layers)
    return sum(spec.state_bytes(value_bytes) + spec.log_bytes(value_bytes, num_tokens) for spec in specs if spec)


def check_weights_fit(settings: WorkerSettings, device: str, needed: int, free: int, total: int) -> None:
    allowed = min(free, int(total * settings.gpu_memory_utilization))
    if needed > allowed:
        raise StartupError(
            f"'{settings.model}' does not fit on {device}: its weights there take {gigabytes(needed)}, and it may use "
            f"{gigabytes(allowed)} ({gigabytes(free)} of {gigabytes(total)} is free, and --gpu-memory-utilization is "
            f"{settings.gpu_memory_utilization}). Raise --tensor-parallel-size, or choose a smaller or quantised model."
        )


def gpu_cache_bytes(
    settings: WorkerSettings, memory: GpuMemory, own_token_bytes: int, neighbour: Footprint | None
) -> int:
    """Returns the memory for the KV cache. `neighbour` is the other worker, if it is on the same GPU."""
    if neighbour is None:
        return max(0, memory.free - int(memory.total * (1 - settings.gpu_memory_utilization)) - memory.working)
    # The two load at the same time, so free memory may or may not count the other yet. Each takes
    # the share that gives both caches the same number of tokens.
    taken = memory.held + memory.working + neighbour.weight_bytes + _SHARED_GPU_BYTES
    share = own_token_bytes / (own_token_bytes + neighbour.token_bytes)
    return max(
        0, min(int((memory.total * settings.gpu_memory_utilization - taken) * share), memory.free - memory.working)
    )


def context_length(settings: WorkerSettings, architecture: Architecture, *, drafting: bool) -> int:
    """Returns the longest sequence to serve. A drafter's may be shorter: longer requests then get no drafts."""
    length = settings.max_model_len or architecture.context
    exact, reason = architecture.exact_up_to or (length, "")
    positions = max(architecture.context, _scaled_positions(architecture))
    if drafting:
        return min(length, positions, exact)
    if length > positions:
        raise StartupError(f"--max-model-len {length} is beyond the {positions} positions of '{settings.model}'.")
    if length > exact:
        raise refusal(settings.model, f"{reason} past {exact} tokens; pass --max-model-len {exact}")
    if settings.num_kv_blocks and settings.num_kv_blocks * settings.block_size < length:
        raise StartupError(
            f"The KV cache is too small for one request: {settings.num_kv_blocks} blocks of {settings.block_size} hold "
            f"{settings.num_kv_blocks * settings.block_size} tokens and the context is {length}. "
            "Raise --num-kv-blocks or lower --max-model-len."
        )
    return length


def _scaled_positions(architecture: Architecture) -> int:
    """The positions that YaRN or linear scaling extends the model's RoPE to, as vLLM counts them, or else 0."""
    rope = getattr(architecture.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear"):
        return 0
    return int((rope.get("original_max_position_embeddings") or architecture.context) * (rope.get("factor") or 1))


def size_cache(
    settings: WorkerSettings, architecture: Architecture, free_bytes: int, *, drafting: bool, windows: bool = True
) -> CacheSize:
    """Divides the layers into cache groups, and gives each its blocks.

    `free_bytes` is what a CPU has left beside the weights, or a GPU's `gpu_cache_bytes`. Without `windows`,
    sliding-window layers keep all their blocks, like full-attention layers.
    """
    length, size = context_length(settings, architecture, drafting=drafting), settings.block_size
    block_bytes: Counter[int] = Counter()  # by window
    for layer in architecture.layers:
        if not layer.recurrent:
            window = layer.window if windows and layer.window < length else 0
            block_bytes[window] += size * layer_token_bytes(settings, architecture, layer)
    first, *others = sorted(block_bytes, key=lambda window: -window if window else -length)
    in_flight = 2 * max_batched_tokens(settings, settings.device) // size
    on_cpu = settings.device.startswith("cpu")
    # On a CPU, the other worker may be sizing its cache from the same memory.
    budget = free_bytes * (0.2 if drafting else 0.6) if on_cpu else free_bytes
    states: tuple[KVCacheGroup, ...] = ()
    states_bytes = 0
    if each_state := state_bytes(settings, architecture, drafting=drafting):
        room = min(budget * _STATE_SHARE, _CPU_CACHE_BYTES) if on_cpu else budget * _STATE_SHARE
        states = (_recurrent_group(settings, int(room) // each_state, drafting),)
        states_bytes = each_state * (states[0].num_blocks + states[0].num_saved_states)

    def groups(num_blocks: int) -> tuple[KVCacheGroup, ...]:
        # A further group needs only each request's window. It gets twice that, so that its prefix cache has room.
        limits = (2 * (settings.max_num_seqs * (window // size + 3) + in_flight) for window in others)
        counts = (num_blocks if settings.num_kv_blocks else min(num_blocks, limit) for limit in limits)
        return KVCacheGroup(num_blocks, first), *map(KVCacheGroup, counts, others)

    def total_bytes(num_blocks: int) -> int:
        return states_bytes + sum(group.num_blocks * block_bytes[group.window] for group in groups(num_blocks))

    def blocks_within(limit: float) -> int:
        return bisect_right(range(1, int(limit) // block_bytes[first] + 1), limit, key=total_bytes)

    one_request = -(-length // size)
    if settings.num_kv_blocks:
        blocks = settings.num_kv_blocks
    else:
        if on_cpu:
            max_blocks = min(blocks_within(_CPU_CACHE_BYTES + states_bytes), _CPU_CACHE_TOKENS // size)
        else:
            max_blocks = _GPU_CACHE_TOKENS // size
        blocks = min(blocks_within(budget), max(one_request, max_blocks))
        if not drafting:
            # A context length that the user chose must fit. The model's own may shrink.
            blocks = max(blocks, one_request if settings.max_model_len else min(one_request, -(-256 // size)))
    if not blocks or total_bytes(blocks) > free_bytes:
        on_gpu = "" if on_cpu else ", or raise --gpu-memory-utilization"
        raise StartupError(
            f"Too little memory for the KV cache of '{settings.model}': it needs {gigabytes(total_bytes(blocks or 1))} "
            f"and {gigabytes(free_bytes)} is free. Lower --max-model-len or --num-kv-blocks{on_gpu}."
        )
    return CacheSize(min(length, blocks * size), (*groups(blocks), *states))


def _recurrent_group(settings: WorkerSettings, max_states: int, drafting: bool) -> KVCacheGroup:
    """Gives running sequences up to three quarters of `max_states`, and the prefix cache the rest."""
    running = max(1, min(settings.max_num_seqs, max_states * 3 // 4))
    saved = max(0, min(max_states - running, max(_MIN_SAVED_STATES, settings.max_num_seqs)))
    max_drafts = undoable_tokens(settings, drafting=drafting)
    return KVCacheGroup(running, recurrent=True, num_saved_states=saved, max_drafts=max_drafts)
