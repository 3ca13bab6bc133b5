"""Checks at start-up that the generic forward computes what transformers computes."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from minedraft.checkpoints.architecture import Architecture, refusal
from minedraft.protocol import KVCacheGroup
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.builder import make_kv_cache
from minedraft.runtime.device import DeviceContext
from minedraft.runtime.forward_context import ForwardContext
from minedraft.runtime.models.generic import GenericForward, UnsupportedAttentionError

_PROBE_TOKENS = 8
# Rounding may send a token to another expert, which changes the rest of its sequence. A wrong forward changes them all.
_PROBE_SEQUENCES = 3
_MOE_PROBE_SEQUENCES = 8  # in 16 bits, where that happens to most sequences
_FLOAT32_TOLERANCE = 1e-3
# With fewer bits, the rounding error depends on the model, so it is measured. The logits may differ by this multiple
# of it, and never by more than _MAX_TOLERANCE.
_ROUNDING_MARGIN = 2
_MAX_TOLERANCE = 0.15
# Ranks quantise their shards after transformers' pass, so the difference includes the error of --quantization itself.
_QUANTISATION_TOLERANCE = 0.6


def probe(
    device_context: DeviceContext, architecture: Architecture, model: Any
) -> Callable[[GenericForward, torch.dtype], str | None]:
    """Runs the unmodified `model` on a few tokens, and returns a function that checks a generic forward against it.

    The generic forward accepts any family, so this check is what refuses those that it would compute wrongly.
    With graphs on, the function also checks `forward_body` and `compute_logits`, and returns the reason if they fail.
    """
    name, device = device_context.settings.model, device_context.device
    quantising = device_context.settings.quantization
    count = min(_PROBE_TOKENS, architecture.context)
    routing_varies = model.dtype != torch.float32 and any(path.endswith("experts") for path, _ in model.named_modules())
    sequences = _MOE_PROBE_SEQUENCES if routing_varies else _PROBE_SEQUENCES
    tokens = torch.arange(sequences * count).view(-1, count).mul(37).add(11) % architecture.vocab_size

    def run_or_refuse(run: Callable[[], Tensor]) -> Tensor:
        try:
            return run().float().cpu()
        except UnsupportedAttentionError as error:
            raise refusal(name, str(error)) from None
        except Exception as error:
            raise refusal(name, f"its model code does not run on a packed batch ({error!r})") from error

    def reference() -> Tensor:
        return run_or_refuse(lambda: model(input_ids=tokens.to(model.device), use_cache=False).logits)

    expected, rounding_error = reference(), None
    if not expected.isfinite().all():
        raise refusal(name, f"its logits are not finite in {str(model.dtype).removeprefix('torch.')}")
    if not quantising and (model.dtype != torch.float32 or architecture.quantisation):
        epsilon = torch.finfo(torch.bfloat16 if architecture.quantisation else model.dtype).eps
        with model.get_input_embeddings().register_forward_hook(lambda _module, _inputs, x: _jitter(x, epsilon)):
            rounding_error = max(epsilon, float(_errors(reference(), expected).median()))

    def in_two_passes(run: Callable[[Tensor, ForwardContext], Tensor]) -> Tensor:
        """The second pass has to read the first one's keys and values from the cache."""
        kv_cache, logits = make_kv_cache(device_context, architecture, (KVCacheGroup(1),), count), []
        for sequence, (start, end) in product(tokens.to(device), ((0, count // 2), (count // 2, count))):
            metadata = AttentionMetadata.of([SequenceSpan(start, end, [0], end - start)], device)
            logits.append(run(sequence[start:end], ForwardContext(device_context.backend, kv_cache, metadata)))
        return torch.cat(logits).cpu().view(*tokens.shape, -1)

    def check(forward: GenericForward, dtype: torch.dtype) -> str | None:
        def matches(logits: Tensor) -> bool:
            if quantising and device_context.drafting:  # its logits need not be exact
                return True
            overall = (logits - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
            if quantising:
                return bool(overall.min() <= (_QUANTISATION_TOLERANCE if device_context.ranks else _MAX_TOLERANCE))
            if rounding_error is None:
                return bool(overall.max() <= _FLOAT32_TOLERANCE)
            close = (overall <= _MAX_TOLERANCE) & (_errors(logits, expected) <= _ROUNDING_MARGIN * rounding_error)
            return bool(close.any())

        if not matches(run_or_refuse(lambda: in_two_passes(lambda *inputs: forward(*inputs).logits))):
            raise refusal(name, "with paged attention its logits differ from transformers' own")
        if not device_context.graphs:
            return None
        try:
            if matches(in_two_passes(lambda *inputs: forward.compute_logits(forward.forward_body(*inputs)[0]))):
                return None
        except Exception as error:  # the family's own code may raise anything
            return f"this model's output head cannot be run separately ({error!r})"
        return "this model's logits differ when its output head runs separately"

    return check


def _jitter(embedded: Tensor, epsilon: float) -> Tensor:
    """Changes the embeddings by about one rounding step, so that every later operation rounds differently."""
    noise = torch.rand(embedded.shape, generator=torch.Generator().manual_seed(0)).sub(0.5).to(embedded.device)
    return (embedded.float() * (1 + 2 * epsilon * noise)).to(embedded.dtype)


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Each sequence's relative error, in the pass where that is larger. Both are [sequences, tokens, vocabulary].

    It compares standard deviations, because adding a constant to a token's logits does not affect sampling.
    """
    errors = (logits - expected).std(2) / expected.std(2).clamp(min=1e-12)
    return torch.stack([half.mean(1) for half in errors.chunk(2, dim=1)]).amax(0)
