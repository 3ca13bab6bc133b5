"""The batched sampler."""

from torch import Tensor

from minedraft.runtime.backends.sampling import SamplingBackend, SamplingBatch
from minedraft.runtime.input_batch import LogitRows
from minedraft.sampling.state import SamplingStates


class Sampler:
    """Samples each token as the argmax of the processed logits plus Gumbel noise.

    The noise depends only on the seed, the choice and the position, so the drafter and the verifier share it.
    Processors run in vLLM's order: logit bias, min_tokens, penalties, temperature, min-p, top-k, top-p. The mask of
    a grammar, allowed_token_ids and bad_words comes before all of them, and is the caller's job. The GPU kernels read
    nothing back to the host.
    """

    def __init__(self, backend: SamplingBackend, states: SamplingStates) -> None:
        self._backend = backend
        self.states = states

    def sample(
        self, logits: Tensor, batch: SamplingBatch, positions: Tensor, drafts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns a token for each row of float32 `logits`, and its probability under the noisy softmax.

        `positions` are those of the sampled tokens. `drafts`, [rows, any], are the uncommitted tokens before each,
        padded with negative values; only the penalties need them. It overwrites `logits`.
        """
        return self._backend.process_and_sample(logits, self.states.tables, batch, positions, drafts)

    def runners_up(
        self, scores: Tensor, batch: SamplingBatch, positions: Tensor, best: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """See `SamplingBackend.runners_up`. `scores` are the logits as `sample` left them, and `best` its tokens."""
        return self._backend.runners_up(scores, self.states.tables, batch, positions, best, count)

    def verify(self, logits: Tensor, batch: SamplingBatch, rows: LogitRows, tokens: Tensor) -> Tensor:
        """Samples at every position, and accepts drafts. See `SamplingBackend.commit` for `tokens` and the result."""
        sampled = self.sample(logits, batch, rows.positions, rows.drafts() if batch.penalties else None)
        token_counts = self.states.tables.token_counts if batch.penalties else None
        return self._backend.commit(*sampled, rows, tokens, token_counts)
