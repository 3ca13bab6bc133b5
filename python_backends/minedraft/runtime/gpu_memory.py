"""Estimates the GPU memory that a worker takes only after its KV cache has been sized."""

from minedraft.protocol import MAX_EXTRA_LOGITS
from minedraft.settings import WorkerSettings, max_batched_tokens

# These two are estimates. With them, an H100 ends within 2% of --gpu-memory-utilization.
_CONTEXT_BYTES = 600_000_000
_GRAPH_NODE_BYTES = 8192

_FORWARD_GRAPHS = 28
_MAX_GRAPH_TOKENS = 512
_LOGIT_COPIES = 4  # in float32, that sampling with logprobs holds at once


def reserved_bytes(
    settings: WorkerSettings, num_layers: int, vocab_size: int, max_model_len: int, *, drafting: bool, graphs: bool
) -> int:
    """Memory for request state, sampling, CUDA graphs and other processes' contexts. It excludes activations."""
    # Each request has its tokens and penalty counts, and at most as much again in block tables and biases.
    request_state = 2 * 4 * settings.max_num_seqs * (max_model_len + vocab_size)
    sampling = _LOGIT_COPIES * max_logit_rows(settings) * vocab_size * 4
    graph_bytes = _graph_bytes(settings, num_layers, vocab_size, drafting) if graphs else 0
    # The orchestrator and the other worker each open a context on this GPU when they first get a tensor from it.
    sends_gpu_tensors = settings.transport == "device" and settings.num_speculative_tokens > 0
    return request_state + sampling + graph_bytes + 2 * _CONTEXT_BYTES * sends_gpu_tensors


def max_logit_rows(settings: WorkerSettings) -> int:
    """The most positions that one pass has logits for."""
    tokens = max_batched_tokens(settings, settings.device)
    return min(tokens, settings.max_num_seqs * (settings.num_speculative_tokens + 1) + MAX_EXTRA_LOGITS)


def _graph_bytes(settings: WorkerSettings, num_layers: int, vocab_size: int, drafting: bool) -> int:
    """The driver's memory for the graphs' nodes, and the logits in the graphs' own memory pool."""
    passes, k = _FORWARD_GRAPHS, settings.num_speculative_tokens
    if drafting:
        # Two loops for each bucket of rows and each bucket of steps. The step buckets add up to less than 5 k.
        passes += 2 * settings.max_num_seqs.bit_length() * min(k * (k + 1) // 2, 5 * k)
        logits = _LOGIT_COPIES * settings.max_num_seqs * vocab_size * 4
    else:
        logits = min(_MAX_GRAPH_TOKENS, max_batched_tokens(settings, settings.device)) * vocab_size * (2 + 4)
    return passes * (11 * num_layers + 20) * _GRAPH_NODE_BYTES + logits
