"""The target answers the prompts through the verifier, which hands over its features as it does when serving."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minedraft.protocol import Batch, Row, Sampling
from minedraft.workers.verifier import VerifierWorker

_PREFILL_TOKENS = 256


@dataclass(frozen=True)
class Example:
    tokens: Tensor
    prompt_length: int
    features: Tensor  # of every token but the last, on the host: the taps and then the final state


@dataclass(eq=False)
class _Answer:
    tokens: list[int]
    sampling: Sampling
    blocks: list[int]
    computed: int = 0
    features: list[Tensor] = field(default_factory=list)


def capture(
    verifier: VerifierWorker,
    prompts: list[list[int]],
    max_tokens: int,
    end_ids: frozenset[int],
    temperature: float,
    seed: int,
    advance: Callable[[int], object],
) -> list[Example]:
    """`advance` is told of finished answers. The pool is split evenly between as many as run at once."""
    info, dtype = verifier.describe(), verifier.model.dtype
    each = -(-info.max_model_len // info.block_size)
    places = [list(range(first, first + each)) for first in range(0, info.num_blocks - each + 1, each)]
    waiting, running, examples = list(enumerate(prompts))[::-1], list[_Answer](), list[Example]()
    while waiting or running:
        while waiting and places:
            index, prompt = waiting.pop()
            sampling = Sampling(temperature=temperature, seed=(seed + index) % 2**64, prompt_length=len(prompt))
            running.append(_Answer(list(prompt), sampling, places.pop()))
        rows, answers, room = [], [], _PREFILL_TOKENS
        for answer in running:
            tokens = answer.tokens[answer.computed : answer.computed + max(room, 1)]
            if room > 0 or answer.computed + 1 == len(answer.tokens):
                room -= len(tokens) - 1
                picks = int(answer.computed + len(tokens) == len(answer.tokens))
                rows.append(
                    Row(answer.computed, tokens, answer.blocks, picks, sampling=answer.sampling, keep_features=True)
                )
                answers.append(answer)
        verdict, sent = verifier.verify(Batch(rows), [])
        assert sent is not None
        features = sent.cpu().view(dtype).view(sum(verdict.feature_counts), -1).split(verdict.feature_counts)
        for answer, own, new in zip(answers, features, verdict.tokens, strict=True):
            answer.features.append(own)
            answer.computed += len(own)
            answer.tokens += new
            prompt_length = answer.sampling.prompt_length
            if new and (new[0] in end_ids or len(answer.tokens) >= min(prompt_length + max_tokens, info.max_model_len)):
                examples.append(Example(torch.tensor(answer.tokens), prompt_length, torch.cat(answer.features)))
                running.remove(answer)
                places.append(answer.blocks)
                advance(1)
    return examples
