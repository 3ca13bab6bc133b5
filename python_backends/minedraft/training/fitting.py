"""The training loop: distils the target's next-token distributions on its own answers into a head."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from minedraft.checkpoints.heads import Head
from minedraft.drafters.heads.base import LlamaDraftHead
from minedraft.drafters.heads.block import BlockDraftHead
from minedraft.drafters.heads.eagle import Eagle, Eagle3, LlamaAutoregressiveHead
from minedraft.training.capture import Example
from minedraft.training.initial import init_head
from minedraft.training.unrolling import unroll_autoregressive, unroll_block

_DEPTH_WEIGHT = 0.6  # the loss decays with depth, because a draft counts only if the earlier ones are accepted
_TEACHER_TEMPERATURE = 0.7  # below 1, because most verified tokens are near the top of the distribution
_WARM_UP_FRACTION, _DECAY_FRACTION = 0.05, 0.6  # of the steps
_FULL_VOCAB_FRACTION = 0.1  # the last steps use the full vocabulary, if the format cannot store a reduced one


@dataclass(frozen=True)
class TrainingConfig:
    """The data and hyperparameters, which are the same for every head that is trained."""

    examples: list[Example]
    embeddings: Tensor  # the target's, like `output_head`
    output_head: Tensor
    # Ascending. The loss covers only these ids, because the full output head can cost more than the rest of the head.
    draft_vocab_ids: Tensor
    drafts: int  # in one round
    epochs: float
    learning_rate: float
    batch_size: int  # sequences in a step
    device: torch.device
    seed: int

    @property
    def steps(self) -> int:
        return max(1, round(self.epochs * len(self.examples) / self.batch_size))


def most_frequent_ids(examples: list[Example], vocab_size: int, count: int) -> Tensor:
    """The `count` most frequent token ids, ascending. Ties go to the lower id: tokenizers put common tokens first."""
    counts = torch.cat([example.tokens for example in examples]).bincount(minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:count].sort().values


class HeadTrainer:
    """Trains one new head with AdamW."""

    def __init__(self, head: Head, config: TrainingConfig) -> None:
        torch.manual_seed(config.seed)
        self._config, self._uses_aux_layers, hidden = (
            config,
            bool(head.hidden_state_spec.aux_layers),
            head.target_hidden_size,
        )
        # Hidden states differ in scale by orders of magnitude, so they are divided by their RMS.
        # The first position is an outlier in every layer, and is left out.
        sample = torch.cat([example.hidden_states[1:] for example in config.examples[:64]]).float()
        rms = sample.square().mean(0).sqrt().clamp(min=1e-6).to(config.device)
        self._aux_rms, self._final_rms = rms[:-hidden], rms[-hidden:]
        self._full_lm_head = config.output_head.to(config.device, torch.float32)
        self._reduced_lm_head = self._full_lm_head[config.draft_vocab_ids]
        self.model = init_head(head, config.embeddings, config.output_head, config.draft_vocab_ids).to(config.device)

    def run(self, report: Callable[[float, float], object]) -> LlamaDraftHead:
        """Trains and returns the head. Raises FloatingPointError if the loss diverges.

        `report` gets each step's loss, and the fraction of first drafts that equal the target's argmax.
        """
        config, model, rng = self._config, self.model, random.Random(self._config.seed)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trainable, config.learning_rate, (0.9, 0.95), weight_decay=0.05, fused=True)
        queue: list[Example] = []
        for step in range(config.steps):
            progress = step / config.steps
            rate = min(1, (step + 1) / config.steps / _WARM_UP_FRACTION, (1 - progress) / _DECAY_FRACTION)
            optimiser.param_groups[0]["lr"] = config.learning_rate * rate
            full_vocab = model.d2t is None and progress >= 1 - _FULL_VOCAB_FRACTION
            loss = agreement = 0.0
            for _ in range(config.batch_size):
                queue = queue or rng.sample(config.examples, len(config.examples))
                example_loss, correct = self._loss(
                    queue.pop(), self._full_lm_head if full_vocab else self._reduced_lm_head
                )
                example_loss.backward()
                loss, agreement = (
                    loss + example_loss.item() / config.batch_size,
                    agreement + correct / config.batch_size,
                )
            if not math.isfinite(loss):
                raise FloatingPointError
            nn.utils.clip_grad_norm_(trainable, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            report(loss, agreement)
        if isinstance(model, Eagle3 | BlockDraftHead):  # the checkpoint formats take unscaled hidden states
            model.fc.weight.data /= self._aux_rms
        return model

    def _loss(self, example: Example, output_head: Tensor) -> tuple[Tensor, float]:
        """Returns one example's loss summed over draft depths, and the fraction of correct first drafts."""
        config, model, hidden = self._config, self.model, len(self._final_rms)
        tokens, hidden_states = example.tokens.to(config.device), example.hidden_states.to(config.device, torch.float32)
        final_states, first = hidden_states[:, -hidden:], example.prompt_length
        inputs = hidden_states[:, :-hidden] / self._aux_rms if self._uses_aux_layers else final_states
        anchors = torch.arange(first, len(final_states), device=config.device)
        if isinstance(model, BlockDraftHead):
            predictions = unroll_block(model, tokens, inputs, anchors)
        else:
            assert isinstance(model, LlamaAutoregressiveHead)
            predictions = unroll_autoregressive(model, tokens, inputs, anchors, config.drafts)
        teacher = (final_states[first:] @ output_head.T / _TEACHER_TEMPERATURE).softmax(dim=1)

        loss, agreement = final_states.new_zeros(()), 0.0
        for depth, prediction in enumerate(predictions[: len(anchors)]):
            count, target_probs = len(anchors) - depth, teacher[depth:]
            logits = prediction.hidden[:count] @ output_head.T
            logits = logits if prediction.bias is None else logits + prediction.bias[:count]
            depth_loss = functional.cross_entropy(logits / _TEACHER_TEMPERATURE, target_probs)
            correct = (logits.argmax(dim=1) == target_probs.argmax(dim=1)).float()
            if prediction.confidence is not None:
                depth_loss = depth_loss + functional.binary_cross_entropy_with_logits(
                    prediction.confidence[:count], correct
                )
            if isinstance(model, Eagle):  # its output is its next input, so it must match the target's state
                error = (prediction.hidden[:count] - final_states[first + depth :]) / self._final_rms
                depth_loss = depth_loss + functional.smooth_l1_loss(error, torch.zeros_like(error))
            loss = loss + depth_loss * _DEPTH_WEIGHT**depth
            agreement = agreement if depth else correct.mean().item()
        return loss, agreement
