"""Sampling in plain torch: the reference for the kernels, and the fallback."""

from torch import Tensor

from minedraft.runtime.backends.noise import gumbel_noise
from minedraft.runtime.backends.sampling import SamplingBackend


class TorchSampling(SamplingBackend):
    def sample(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.clone()
        for row in keys[:, 0].nonzero().flatten().tolist():
            scores[row] += gumbel_noise(keys[row : row + 1, 1:].long() & 0xFFFFFFFF, scores.shape[1])[0]
        best, tokens = scores.max(dim=1)
        return tokens, (best - scores.logsumexp(dim=1)).exp()
