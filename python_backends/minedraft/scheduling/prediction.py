"""Predicted outputs: follows an output through the text that its request expects, to draft what comes next."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

# A match of this many tokens is followed until it breaks. A shorter one is compared with the others at each token.
_FIRM_MATCH = 16
# A match is near if it ends at most this many tokens after the place where the output left the prediction.
_NEAR = 48
# Matches are grouped by their length. Each group has its prior chance that the next token matches too, for a far and
# for a near match, and the prior's weight in tokens.
_GROUP_STARTS = (0, 1, 2, 3, 4, 8, _FIRM_MATCH)
_PRIORS = ((0.3, 0.3), (0.1, 0.35), (0.2, 0.6), (0.35, 0.75), (0.55, 0.88), (0.8, 0.95), (0.97, 0.98))
_PRIOR_WEIGHTS = (4, 4, 4, 4, 8, 16, 64)


class Prediction:
    """The tokens that a request expects, indexed by value. Its choices share one."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = np.array(tokens, np.int32)
        self._order = np.argsort(self.tokens, kind="stable").astype(np.int32)
        self._sorted = self.tokens[self._order]

    def places(self, token: int) -> NDArray[np.int32]:
        start, end = np.searchsorted(self._sorted, np.array([token, token + 1], np.int32))
        return self._order[start:end]


class PredictionCursor:
    """Where one sequence is in its prediction, and how well that has predicted it.

    Every output token shows whether the prediction was right there, drafted or not. So a useless one is found out
    without verifying drafts.
    """

    def __init__(self, prediction: Prediction, prompt_length: int) -> None:
        self._prediction, self._prompt_length = prediction, prompt_length
        self._num_seen = prompt_length
        self._next: int | None = 0  # the index of the token that is expected next
        self._length = 0  # of the match that ends there
        self._anchor = 0  # the end of the last trusted match
        self._near = True
        self._seen = [[0, 0] for _ in _GROUP_STARTS]
        self._right = [[0, 0] for _ in _GROUP_STARTS]
        self.last_trusted = prompt_length  # the sequence's length at the end of the last trusted match

    def continuation(self, tokens: list[int], count: int) -> tuple[list[int], list[float]]:
        """Returns up to `count` tokens to follow the sequence's `tokens`, and each one's chance given those before."""
        while self._num_seen < len(tokens):
            self._advance(tokens)
        if self._next is None:
            return [], []
        expected: list[int] = self._prediction.tokens[self._next : self._next + count].tolist()
        rates = [self._rate(group) for group in range(len(_GROUP_STARTS))]
        return expected, [rates[_group(self._length + depth)] for depth in range(len(expected))]

    def _rate(self, group: int) -> float:
        near, weight = self._near, _PRIOR_WEIGHTS[group]
        return (self._right[group][near] + weight * _PRIORS[group][near]) / (self._seen[group][near] + weight)

    def _advance(self, tokens: list[int]) -> None:
        token, predicted = tokens[self._num_seen], self._prediction.tokens
        self._num_seen += 1
        right = False
        if self._next is not None and self._next < len(predicted):
            right = int(predicted[self._next]) == token
            self._seen[_group(self._length)][self._near] += 1
            self._right[_group(self._length)][self._near] += right
        if right and self._next is not None and self._length >= _FIRM_MATCH:
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._search(tokens[max(self._prompt_length, self._num_seen - _FIRM_MATCH) : self._num_seen])
        if self._next is not None and self._length >= (4 if self._near else _FIRM_MATCH):
            self._anchor, self._near, self.last_trusted = self._next, True, self._num_seen

    def _search(self, recent: list[int]) -> None:
        """Finds where the end of `recent` occurs. A longer match is better, and so is one soon after the anchor."""
        predicted, places = self._prediction.tokens, self._prediction.places(recent[-1])
        if not len(places):
            self._next, self._length = None, 0
            return
        lengths, alive = np.ones(len(places), np.int32), np.arange(len(places))
        for back in range(1, len(recent)):
            before = places[alive] - back
            alive = alive[(before >= 0) & (predicted[np.maximum(before, 0)] == recent[-1 - back])]
            if not len(alive):
                break
            lengths[alive] += 1
        # Each further token of a match makes up for eight times the distance. Going back is rarer than skipping.
        ahead = places + 1 - self._anchor
        best = int(np.argmax(lengths - np.log2(np.where(ahead > 0, ahead, 8 - 8 * ahead)) / 3))
        self._next, self._length, self._near = int(places[best]) + 1, int(lengths[best]), bool(0 < ahead[best] <= _NEAR)


def _group(length: int) -> int:
    return bisect_right(_GROUP_STARTS, length) - 1
