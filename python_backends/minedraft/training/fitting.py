"""Fits a head to the target's distributions over its own answers."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from minedraft.checkpoints.heads import Head
from minedraft.drafters.block import BlockNetwork
from minedraft.drafters.chain import Chain, Eagle, Eagle3
from minedraft.drafters.network import OwnNetwork
from minedraft.training.capture import Example
from minedraft.training.initial import new_network
from minedraft.training.unrolling import unroll_block, unroll_chain

_DEPTH_WEIGHT = 0.6  # a later draft counts only if those before it pass
_TEACHER_TEMPERATURE = 0.7  # most of what is verified is near the top of the distribution
_WARM_UP_SHARE, _DECAY_SHARE = 0.05, 0.6  # of the steps
_WHOLE_VOCABULARY_SHARE = 0.1  # of the steps, at the end, for a format that cannot store a reduced vocabulary


@dataclass(frozen=True)
class Lesson:
    examples: list[Example]
    embeddings: Tensor  # the target's, like `output_head`
    output_head: Tensor
    common_ids: Tensor  # ascending. The loss is over these, since the whole head may outweigh the network.
    drafts: int
    epochs: float
    learning_rate: float
    batch_size: int  # sequences in a step
    device: torch.device
    seed: int

    @property
    def steps(self) -> int:
        return max(1, round(self.epochs * len(self.examples) / self.batch_size))


def commonest_ids(examples: list[Example], vocab_size: int, count: int) -> Tensor:
    """Among ids that are as rare, the lower: tokenizers number their commoner tokens first."""
    seen = torch.cat([example.tokens for example in examples]).bincount(minlength=vocab_size)
    return seen.argsort(descending=True, stable=True)[:count].sort().values


class Fitting:
    def __init__(self, head: Head, lesson: Lesson) -> None:
        torch.manual_seed(lesson.seed)
        self._lesson, self._tapped, hidden = lesson, bool(head.needs.taps), head.target_hidden_size
        # Taps differ in scale by orders of magnitude. The first position is an outlier in all of them.
        sample = torch.cat([example.features[1:] for example in lesson.examples[:64]]).float()
        spread = sample.square().mean(0).sqrt().clamp(min=1e-6).to(lesson.device)
        self._tap_spread, self._final_spread = spread[:-hidden], spread[-hidden:]
        self._whole_head = lesson.output_head.to(lesson.device, torch.float32)
        self._common_head = self._whole_head[lesson.common_ids]
        self.network = new_network(head, lesson.embeddings, lesson.output_head, lesson.common_ids).to(lesson.device)

    def run(self, report: Callable[[float, float], object]) -> OwnNetwork:
        """`report` gets each step's loss, and the share of its first drafts that were the target's likeliest."""
        lesson, network, chance = self._lesson, self.network, random.Random(self._lesson.seed)
        learnt = [parameter for parameter in network.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(learnt, lesson.learning_rate, (0.9, 0.95), weight_decay=0.05, fused=True)
        queue: list[Example] = []
        for step in range(lesson.steps):
            done = step / lesson.steps
            rate = min(1, (step + 1) / lesson.steps / _WARM_UP_SHARE, (1 - done) / _DECAY_SHARE)
            optimiser.param_groups[0]["lr"] = lesson.learning_rate * rate
            whole = network.d2t is None and done >= 1 - _WHOLE_VOCABULARY_SHARE
            loss = agreement = 0.0
            for _ in range(lesson.batch_size):
                queue = queue or chance.sample(lesson.examples, len(lesson.examples))
                own, right = self._loss(queue.pop(), self._whole_head if whole else self._common_head)
                own.backward()
                loss, agreement = loss + own.item() / lesson.batch_size, agreement + right / lesson.batch_size
            if not math.isfinite(loss):
                raise FloatingPointError
            nn.utils.clip_grad_norm_(learnt, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            report(loss, agreement)
        if isinstance(network, Eagle3 | BlockNetwork):  # the published formats take raw features
            network.fc.weight.data /= self._tap_spread
        return network

    def _loss(self, example: Example, output_head: Tensor) -> tuple[Tensor, float]:
        lesson, network, hidden = self._lesson, self.network, len(self._final_spread)
        tokens, features = example.tokens.to(lesson.device), example.features.to(lesson.device, torch.float32)
        finals, first = features[:, -hidden:], example.prompt_length
        given = features[:, :-hidden] / self._tap_spread if self._tapped else finals
        anchors = torch.arange(first, len(finals), device=lesson.device)
        if isinstance(network, BlockNetwork):
            guesses = unroll_block(network, tokens, given, anchors)
        else:
            assert isinstance(network, Chain)
            guesses = unroll_chain(network, tokens, given, anchors, lesson.drafts)
        teacher = (finals[first:] @ output_head.T / _TEACHER_TEMPERATURE).softmax(dim=1)

        loss, agreement = finals.new_zeros(()), 0.0
        for depth, guess in enumerate(guesses[: len(anchors)]):
            count, wanted = len(anchors) - depth, teacher[depth:]
            logits = guess.hidden[:count] @ output_head.T
            logits = logits if guess.bias is None else logits + guess.bias[:count]
            own = functional.cross_entropy(logits / _TEACHER_TEMPERATURE, wanted)
            right = (logits.argmax(dim=1) == wanted.argmax(dim=1)).float()
            if guess.confidence is not None:
                own = own + functional.binary_cross_entropy_with_logits(guess.confidence[:count], right)
            if isinstance(network, Eagle):  # its output is its next input, so it must stay like the target's state
                error = (guess.hidden[:count] - finals[first + depth :]) / self._final_spread
                own = own + functional.smooth_l1_loss(error, torch.zeros_like(error))
            loss = loss + own * _DEPTH_WEIGHT**depth
            agreement = agreement if depth else right.mean().item()
        return loss, agreement
