"""Generates training data: the target answers the prompts, and returns its hidden states as it does when serving."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minedraft.protocol import NewRequest, SamplingParams, StateUpdate, VerifyBatch, VerifyCommand, VerifyRow
from minedraft.workers.verifier import VerifierWorker

_PREFILL_TOKENS = 256


@dataclass(frozen=True)
class Example:
    tokens: Tensor
    prompt_length: int
    hidden_states: Tensor  # of every token but the last, on the host: the aux layers and then the final state


@dataclass(eq=False)
class _Generation:
    slot: int
    tokens: list[int]
    prompt_length: int
    num_computed: int = 0
    hidden_states: list[Tensor] = field(default_factory=list)


def capture(
    verifier: VerifierWorker,
    prompts: list[list[int]],
    max_tokens: int,
    end_ids: frozenset[int],
    temperature: float,
    seed: int,
    advance: Callable[[int], object],
) -> list[Example]:
    """Answers every prompt, and calls `advance` for each answer. Each slot owns an equal part of the KV cache."""
    info = verifier.describe()
    blocks_per_slot = -(-info.max_model_len // info.block_size)
    blocks_by_group = [1 if group.recurrent else blocks_per_slot for group in info.groups]  # that a slot owns
    free_slots = list(
        range(min(group.num_blocks // count for group, count in zip(info.groups, blocks_by_group, strict=True)))
    )
    waiting, running, examples = list(enumerate(prompts))[::-1], list[_Generation](), list[Example]()
    update = StateUpdate(reset=True)
    while waiting or running:
        while waiting and free_slots:
            (index, prompt), slot = waiting.pop(), free_slots.pop()
            sampling = SamplingParams(temperature=temperature, seed=(seed + index) % 2**64, prompt_length=len(prompt))
            update.new_requests.append(NewRequest(slot, prompt, sampling))
            update.new_blocks += (
                (group, slot, block, slot * count + block)
                for group, count in enumerate(blocks_by_group)
                for block in range(count)
            )
            running.append(_Generation(slot, list(prompt), len(prompt)))
        scheduled = _schedule(running)
        rows = list(scheduled.values())
        output, sent = verifier.verify(VerifyCommand(VerifyBatch(rows, update)), [])
        assert output is not None and sent is not None
        update, lengths = StateUpdate(), [row.end - row.start for row in rows]
        hidden_states = sent.cpu().view(verifier.model.dtype).view(sum(lengths), -1).split(lengths)
        for each, states, tokens in zip(scheduled, hidden_states, output.tokens, strict=True):
            each.hidden_states.append(states)
            each.num_computed += len(states)
            each.tokens += tokens
            max_length = min(each.prompt_length + max_tokens, info.max_model_len)
            if tokens and (tokens[0] in end_ids or len(each.tokens) >= max_length):
                examples.append(Example(torch.tensor(each.tokens), each.prompt_length, torch.cat(each.hidden_states)))
                running.remove(each)
                free_slots.append(each.slot)
                update.freed_slots.append(each.slot)
                advance(1)
    return examples


def _schedule(running: list[_Generation]) -> dict[_Generation, VerifyRow]:
    """Gives each decoding sequence its token, and the others a chunk of prefill while there is room."""
    rows, room = {}, _PREFILL_TOKENS
    for each in running:
        start, length = each.num_computed, len(each.tokens)
        if room > 0 or start + 1 == length:
            end = min(length, start + max(room, 1))
            room -= end - start - 1
            rows[each] = VerifyRow(each.slot, start, end, sample=end == length, return_hidden_states=True)
    return rows
