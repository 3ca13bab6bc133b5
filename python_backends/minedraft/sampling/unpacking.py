"""Reads the rows of `pack_logprobs`. It has no torch, as the orchestrator uses it too."""

import numpy as np
from numpy.typing import NDArray

from minedraft.protocol import TokenLogprobs


def chosen_logprobs(packed: NDArray[np.int32]) -> NDArray[np.float32]:
    return packed[:, 1].view(np.float32)


def unpack_logprobs(packed: NDArray[np.int32], tokens: list[int], num_top: int) -> list[TokenLogprobs]:
    """Unpacks the first rows of `pack_logprobs`, one for each token, with at most `num_top` other tokens."""
    width = packed.shape[1] // 2 - 1
    values, ids = packed[:, 1 : 2 + width].view(np.float32).tolist(), packed[:, 2 + width :].tolist()
    results = []
    for token, rank, (logprob, *top), top_ids in zip(tokens, packed[:, 0].tolist(), values, ids, strict=False):
        others = [index for index, other in enumerate(top_ids[:num_top]) if other != token]
        results.append(
            TokenLogprobs(
                [token, *(top_ids[index] for index in others)],
                [logprob, *(top[index] for index in others)],
                [rank, *(index + 1 for index in others)],
            )
        )
    return results
