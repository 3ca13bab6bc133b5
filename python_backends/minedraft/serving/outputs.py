"""The engine's outputs as the tensors of Triton's vLLM backend, and those that we add."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.engine.request import Delta, Output, Request
from minedraft.engine.text import Vocabulary
from minedraft.serving.failures import error_text
from minedraft.serving.inputs import Inputs

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_TIMES = ("arrival_time_ns", "first_scheduled_time_ns", "first_token_time_ns", "last_token_time_ns")
# The outputs that each `return_` input adds.
_SWITCHES = {
    "return_finish_reason": ("finish_reason",),
    "return_cumulative_logprob": ("cumulative_logprob",),
    "return_logprobs": ("logprobs",),
    "return_num_input_tokens": ("num_input_tokens",),
    "return_num_output_tokens": ("num_output_tokens",),
    "return_token_ids": ("token_ids",),
    "return_perf_metrics": ("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens", *_TIMES),
    "return_tensorrt_llm_outputs": ("cum_log_probs", "output_log_probs", "batch_index", "sequence_index"),
}


def strings(texts: Iterable[str]) -> Any:
    return np.array([text.encode() for text in texts], dtype=object)


def text_response(text: str) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", strings([text]))])


def ticketed_failure(ticket: str, error: Exception) -> Any:
    """An error as text after the caller's ticket: on 2.51, BLS loses an error that is not the first response."""
    return text_response(ticket + error_text(error))


class ResponseBuilder:
    """For one request. `echo` is put before each choice's text."""

    def __init__(self, inputs: Inputs, requested: Iterable[str], vocabulary: Vocabulary, echo: str) -> None:
        switched = [
            "text_output",
            *(name for switch, names in _SWITCHES.items() if inputs.one(switch) for name in names),
        ]
        # Older servers can crash while discarding an output that was not requested.
        self._names = [name for name in switched if name in set(requested)]
        self._vocabulary = vocabulary
        self._echo = echo

    def __call__(self, request: Request, output: Output) -> Any:
        request.render(output)
        deltas = output.deltas
        moments = (request.arrival_time, request.scheduled_time, request.first_token_time, time.monotonic())
        makers: dict[str, Callable[[], Any]] = {
            "text_output": lambda: strings(self._echo + (delta.text or "") for delta in deltas),
            "finish_reason": lambda: strings(str(delta.finish_reason) for delta in deltas),
            "cumulative_logprob": lambda: np.array([delta.cumulative_logprob for delta in deltas], np.float32),
            "logprobs": lambda: strings(self._logprobs(request, delta) for delta in deltas),
            "num_input_tokens": lambda: np.array([len(request.prompt)], np.uint32),
            "num_output_tokens": lambda: np.array([len(delta.token_ids) for delta in deltas], np.uint32),
            "token_ids": lambda: strings(json.dumps(delta.token_ids) for delta in deltas),
            "acceptance_rate": lambda: np.array([output.accepted_tokens / max(1, output.draft_tokens)], np.float32),
            "total_accepted_draft_tokens": lambda: np.array([output.accepted_tokens], np.int32),
            "total_draft_tokens": lambda: np.array([output.draft_tokens], np.int32),
            "cum_log_probs": lambda: makers["cumulative_logprob"](),
            "output_log_probs": lambda: _logprob_matrix(deltas),
            "batch_index": lambda: np.zeros(1, np.int32),
            "sequence_index": lambda: np.arange(len(deltas), dtype=np.int32),
        }
        arrays = {
            name: makers[name]() if name in makers else np.array([(moments[_TIMES.index(name)] or 0) * 1e9], np.int64)
            for name in self._names
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in arrays.items()])

    def _logprobs(self, request: Request, delta: Delta) -> str:
        if request.parameters.logprobs is None:
            return "null"
        return json.dumps(
            [
                {
                    id_: {
                        "logprob": max(logprob, _LOWEST_LOGPROB),
                        "rank": rank,
                        "decoded_token": self._vocabulary.decode([id_]),
                    }
                    for id_, logprob, rank in zip(entry.ids, entry.logprobs, entry.ranks, strict=True)
                }
                for entry in delta.logprobs
            ]
        )


def _logprob_matrix(deltas: list[Delta]) -> Any:
    """[choices, tokens], padded with zeros."""
    matrix = np.zeros((len(deltas), max(1, *(len(delta.token_ids) for delta in deltas))), np.float32)
    for row, delta in zip(matrix, deltas, strict=True):
        row[: len(delta.logprobs)] = [entry.logprobs[0] for entry in delta.logprobs]
    return matrix
