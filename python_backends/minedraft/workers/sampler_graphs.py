"""Captures the end of the verifier's pass as CUDA graphs: the output head, sampling, and the acceptance of drafts."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from minedraft.runtime.cuda_graphs.capture import CudaGraphs, bucket_for, buckets
from minedraft.runtime.cuda_graphs.static_inputs import StaticInputs
from minedraft.runtime.model_runner import ModelRunner
from minedraft.runtime.request_state import RequestStates
from minedraft.sampling.sampler import Sampler

_MAX_LOGITS = 512  # rows; the graphs' memory pool keeps room for this many


class SamplerGraphs:
    """A pass is three replays: `inputs.build`, `inputs.forward` and `run`.

    The last has its own bucket, so that a chunk of a prompt adds no rows of logits.
    """

    def __init__(self, model: ModelRunner, graphs: CudaGraphs, requests: RequestStates, sampler: Sampler) -> None:
        self.inputs = StaticInputs(model, requests)
        self._graphs, self._requests, self._sampler = graphs, requests, sampler
        self._buckets = buckets(self.inputs.padded.buckets, _MAX_LOGITS)
        self._tokens = torch.zeros(self._buckets[-1], dtype=torch.int32, device=model.device)
        graphs.check(partial(self._work, self._buckets[0], True))
        # The largest is captured first, so that the others can reuse its memory.
        for key in reversed(list(product(self._buckets, (False, True)))):
            graphs.capture((self, *key), partial(self._work, *key))

    def fits(self, num_logits: int) -> bool:
        return num_logits <= self._buckets[-1]

    def run(self, num_logits: int, *, processed: bool) -> Tensor:
        """Returns `Sampler.verify`'s tokens, which last until the next pass. `processed` is as for `any_batch`."""
        self._graphs.replay((self, bucket_for(self._buckets, num_logits), processed))
        return self._tokens[:num_logits]

    def _work(self, size: int, processed: bool) -> None:
        rows = self.inputs.logit_rows(size)
        batch = self._sampler.states.any_batch(rows.slots, processed=processed)
        logits = self.inputs.padded.logits(rows.indices)
        self._tokens[:size].copy_(self._sampler.verify(logits, batch, rows, self._requests.tokens))
