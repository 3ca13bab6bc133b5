"""Converts the engine's outputs to responses: the tensors of Triton's vLLM backend, and some more."""

import json
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.engine.outputs.detokenizer import Vocabulary
from minedraft.engine.outputs.prompt import prompt_texts
from minedraft.engine.outputs.request import Delta, Request, RequestOutput
from minedraft.engine.outputs.token_text import TokenText
from minedraft.protocol import TokenLogprobs
from minedraft.serving.frontend.inputs import RequestInputs

_MIN_LOGPROB = -9999.0  # JSON has no infinity
_TIME_OUTPUTS = ("arrival_time_ns", "first_scheduled_time_ns", "first_token_time_ns", "last_token_time_ns")
# The outputs that each `return_` input adds.
_OPTIONAL_OUTPUTS = {
    "return_finish_reason": ("finish_reason",),
    "return_cumulative_logprob": ("cumulative_logprob",),
    "return_logprobs": ("logprobs",),
    "return_prompt_logprobs": ("prompt_logprobs",),
    "return_num_input_tokens": ("num_input_tokens",),
    "return_num_output_tokens": ("num_output_tokens",),
    "return_token_ids": ("token_ids",),
    "return_perf_metrics": ("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens", *_TIME_OUTPUTS),
    "return_tensorrt_llm_outputs": ("cum_log_probs", "output_log_probs", "batch_index", "sequence_index"),
}


def string_array(texts: Iterable[str]) -> Any:
    return np.array([text.encode() for text in texts], dtype=object)


def text_response(text: str) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", string_array([text]))])


class ResponseBuilder:
    """Builds the responses to one request. `echo` is put before each choice's text."""

    def __init__(self, inputs: RequestInputs, requested: Iterable[str], vocabulary: Vocabulary, echo: str) -> None:
        enabled = [
            "text_output",
            *(name for flag, names in _OPTIONAL_OUTPUTS.items() if inputs.scalar(flag) for name in names),
        ]
        # Never build an output that was not requested. Triton would discard it, and 2.51 can crash in doing so.
        self._names = [name for name in enabled if name in set(requested)]
        self._vocabulary = vocabulary
        self._echo = echo
        # minedraft_client asks for these. Its first release fails on additions, and older exports have no new tensor.
        self._with_bytes = "token_bytes" in inputs.commands
        self._with_details = "details" in inputs.commands
        self._with_prompt = "prompt_tokens" in inputs.commands
        self._first = True

    def describes_prompt(self, request: Request) -> bool:
        """Whether the first response has an entry for each prompt token."""
        return self._with_prompt or request.prompt_logprobs is not None

    def __call__(self, request: Request) -> tuple[Any, bool]:
        """Takes the request's new output. Returns the response, and whether it is the final one."""
        output = request.take_output()
        tensors = [pb_utils.Tensor(name, self._array(name, request, output)) for name in self._names]
        self._first = False
        return pb_utils.InferenceResponse(tensors), output.final

    def _array(self, name: str, request: Request, output: RequestOutput) -> Any:
        deltas = output.deltas
        match name:
            case "text_output":
                return string_array(self._echo + delta.text for delta in deltas)
            case "finish_reason":
                return string_array(str(delta.finish_reason) for delta in deltas)
            case "num_input_tokens":
                return np.array([len(request.prompt)], np.uint32)
            case "num_output_tokens":
                return np.array([len(delta.token_ids) for delta in deltas], np.uint32)
            case "token_ids":
                texts = [json.dumps(delta.token_ids) for delta in deltas]
                if self._with_details:
                    cached = min(choice.sequence.cached_tokens for choice in request.choices)
                    texts.append(json.dumps([cached, [delta.stop_reason for delta in deltas]]))
                    if self._first and self._with_prompt:
                        tokens = prompt_texts(self._vocabulary, request.prompt)
                        texts += json.dumps(request.prompt), json.dumps([token.text for token in tokens])
                        texts.append(self._prompt_logprobs(request, tokens))
                return string_array(texts)
            case "prompt_logprobs":
                return string_array([self._prompt_logprobs(request)])
            case "cumulative_logprob" | "cum_log_probs":
                return np.array([delta.cumulative_logprob for delta in deltas], np.float32)
            case "logprobs":
                return string_array(self._logprobs(request, delta) for delta in deltas)
            case "output_log_probs":
                return _logprob_matrix(deltas)
            case "acceptance_rate":
                return np.array([output.accepted_tokens / max(1, output.draft_tokens)], np.float32)
            case "total_accepted_draft_tokens":
                return np.array([output.accepted_tokens], np.int32)
            case "total_draft_tokens":
                return np.array([output.draft_tokens], np.int32)
            case "batch_index":
                return np.zeros(1, np.int32)
            case "sequence_index":
                return np.arange(len(deltas), dtype=np.int32)
        times = (request.arrival_time, request.scheduled_time, request.first_token_time, time.monotonic())
        return np.array([(times[_TIME_OUTPUTS.index(name)] or 0) * 1e9], np.int64)

    def _logprobs(self, request: Request, delta: Delta) -> str:
        if request.parameters.logprobs is None:
            return "null"
        return json.dumps([self._position(*each) for each in zip(delta.logprobs, delta.token_texts, strict=True)])

    def _prompt_logprobs(self, request: Request, tokens: list[TokenText] | None = None) -> str:
        """The first token has no logprob. Positions are encoded one by one, so that other threads can run."""
        if request.prompt_logprobs is None:
            return "null"
        if not self._first:
            return "[]"
        tokens = tokens or prompt_texts(self._vocabulary, request.prompt)
        positions = (self._position(*each) for each in zip(request.prompt_logprobs, tokens[1:], strict=True))
        return f"[{', '.join(['null', *map(json.dumps, positions)])}]"

    def _position(self, top: TokenLogprobs, sampled: TokenText) -> dict[int, dict[str, Any]]:
        """Describes the sampled token, which is the first of `top`, and its alternatives."""
        position: dict[int, dict[str, Any]] = {}
        for id_, logprob, rank in zip(top.ids, top.logprobs, top.ranks, strict=True):
            if id_ == top.ids[0]:
                text, data = sampled.text, sampled.data
            else:
                data = self._vocabulary.token_bytes(id_)
                text = data.decode(errors="replace")
            position[id_] = {"logprob": max(logprob, _MIN_LOGPROB), "rank": rank, "decoded_token": text}
            if self._with_bytes and data != text.encode():
                position[id_]["bytes"] = list(data)
        return position


def _logprob_matrix(deltas: list[Delta]) -> Any:
    """The logprobs of the sampled tokens, as [choices, tokens] padded with zeros."""
    matrix = np.zeros((len(deltas), max(1, *(len(delta.token_ids) for delta in deltas))), np.float32)
    for row, delta in zip(matrix, deltas, strict=True):
        row[: len(delta.logprobs)] = [entry.logprobs[0] for entry in delta.logprobs]
    return matrix
