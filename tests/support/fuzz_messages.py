"""Fuzzes the messages to both workers, which run a tiny model on the native kernels. Those check no index.

A worker answers any exception with an error. So a damaged message must neither crash nor hang the process, and after
a reset the worker must compute what it did before.
"""

import contextlib
import functools
import tempfile

import msgspec
from hypothesis import strategies as st

from minedraft.protocol import (
    DraftCommand,
    DraftRow,
    EarlyStop,
    SamplingParams,
    StateUpdate,
    VerifyBatch,
    VerifyCommand,
    VerifyRow,
)
from support.fuzzing import NUMBERS, mutate_bytes, mutate_value

_LEAVES = (*NUMBERS, *NUMBERS, float("nan"), float("inf"), None, True, "", [], [0], {})
_SAMPLING = SamplingParams(
    **{"temperature": 0.8, "seed": 3, "choice": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2},
    **{"logit_bias": ((5, 1.0),), "prompt_length": 4, "end_ids": (2,), "min_length": 7, "logprobs": 2},
)


class _Workers:
    def __init__(self):
        import torch  # here, so that the other targets start quickly

        from support import models
        from support.engines import load_worker, new_requests

        self._folder = tempfile.TemporaryDirectory()
        folder = models.save(models.tiny_model(models.tiny_config()), self._folder.name)
        self.verifier, self.drafter = load_worker(folder), load_worker(folder, drafting=True)
        self.drafts = [torch.arange(4, 10, dtype=torch.int32)]
        first = new_requests([[5, 6, 7], [8, 9, 10, 11, 12]], [SamplingParams(), _SAMPLING], blocks_each=4)
        later = StateUpdate(freed_slots=[0], new_blocks=[(0, 1, 4, 9)])
        # For each worker: a command that resets it, and one that can follow.
        self.commands = {
            self.verifier.verify: (
                VerifyCommand(VerifyBatch([VerifyRow(0, 0, 3), VerifyRow(1, 0, 5, 0, 0)], first)),
                VerifyCommand(VerifyBatch([VerifyRow(1, 5, 9, 3, 1)], later), max_wait=60.0),
            ),
            self.drafter.draft: (
                DraftCommand([DraftRow(0, 0, 3, 0, 0, 2), DraftRow(1, 0, 5, 0, 0, 3)], first, models.VOCAB_SIZE),
                DraftCommand(
                    [DraftRow(1, 5, 8, 2, 1, 2)],
                    msgspec.structs.replace(later, new_tokens=[(1, [13])]),
                    models.VOCAB_SIZE,
                    EarlyStop(0.1, 0.1, (0.2, 0.9)),
                    return_first_drafts=True,
                ),
            ),
        }
        self.expected = {call: self.result(call, commands[0]) for call, commands in self.commands.items()}
        for call, commands in self.commands.items():
            self.result(call, commands[1])

    def result(self, call, command):
        output, tensor = call(command, self.drafts)
        return output.tokens if tensor is None else tensor.tolist()


_workers = functools.cache(_Workers)


def worker_messages(rng):
    workers = _workers()
    call, commands = rng.choice(list(workers.commands.items()))
    assert workers.result(call, commands[0]) == workers.expected[call]
    value = msgspec.msgpack.decode(msgspec.msgpack.encode(rng.choice(commands)))
    for _ in range(rng.randint(1, 2)):
        value = mutate_value(rng, value, _LEAVES)
    message = msgspec.msgpack.encode(value)
    try:
        command = msgspec.msgpack.decode(
            mutate_bytes(rng, message) if rng.random() < 0.2 else message, type=type(commands[0])
        )
    except (msgspec.DecodeError, UnicodeDecodeError):
        return
    with contextlib.suppress(Exception):
        call(command, workers.drafts)


TARGETS = {"worker-messages": (st.randoms(use_true_random=True), worker_messages)}
