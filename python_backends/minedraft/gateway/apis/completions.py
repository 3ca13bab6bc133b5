"""The /v1/completions route."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from minedraft.gateway import limits
from minedraft.gateway.apis.openai import Envelope, StreamOptions, by_rank, encoded, token_name
from minedraft.gateway.apis.scoring import NumLogprobs, Position, echoed_positions, echoed_texts, prompt_logprobs
from minedraft.gateway.bodies import Body, convert
from minedraft.gateway.generation import Generation, Json
from minedraft_client import Choice, Completion, Parameters, ServerInfo


class CompletionBody(Body, kw_only=True):
    max_values = limits.MAX_TOKEN_IDS

    prompt: str | list[Any]
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    echo: bool = False
    prompt_logprobs: NumLogprobs | None = None
    suffix: Literal[""] = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


@dataclass
class _Progress:
    """One choice so far."""

    offset: int = 0  # of its next token in its text
    chunks: list[Json] = field(default_factory=list)  # kept only if the request does not stream


@dataclass
class _Start:
    """What each choice of a prompt has in its first chunk."""

    text: str = ""  # the echoed prompt
    logprobs: Json = field(default_factory=dict)  # the echoed prompt's, by column
    fields: Json = field(default_factory=dict)
    choices_left: int = 0  # that have not had it


class CompletionGeneration(Generation):
    """A text completion request, with one prompt or several."""

    id_prefix = "cmpl-"

    def __init__(self, model: str, body: CompletionBody, parameters: Parameters, server: ServerInfo) -> None:
        multiple = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given = body.prompt if multiple else [body.prompt]
        limits.check("prompt", len(given), limits.MAX_PROMPTS, "prompts")
        parameter_bytes = limits.check_parameters(parameters)
        prompts: list[str | list[int]] = []
        for each in given:
            prompts.append(each if isinstance(each, str) else convert(each, list[int], "prompt"))
            limits.check_prompt("prompt", prompts[-1], server)
        super().__init__(model, body, prompts, parameters)
        # As in vLLM, `prompt_token_ids` takes the place of the echo.
        self._echo, self._tokens_as_ids = body.echo and not body.return_token_ids, body.return_tokens_as_token_ids
        self._num_prompt_logprobs, self._num_echo_logprobs = body.prompt_logprobs, None
        if self._echo and "logprobs" in parameters:
            self._num_echo_logprobs = convert(parameters["logprobs"], NumLogprobs, "logprobs")
        if wanted := [each for each in (self._num_prompt_logprobs, self._num_echo_logprobs) if each is not None]:
            self.parameters["prompt_logprobs"] = max(wanted)
        elif self._echo and ("truncate_prompt_tokens" in parameters or not all(isinstance(p, str) for p in prompts)):
            self.parameters["return_prompt_tokens"] = True
        self.parameter_bytes = parameter_bytes
        self.prompt_token_ids = {} if body.return_token_ids else None
        self._envelope = Envelope(self, body.stream_options, "text_completion", "text_completion")
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)
        self._starts: dict[int, _Start] = {}  # by prompt
        self._finished: dict[int, msgspec.Raw] = {}

    def start(self, prompt: int, chunk: Completion) -> None:
        start = self._starts[prompt] = _Start(choices_left=len(chunk.choices))
        if self._echo:
            given = self.prompts[prompt]
            texts = [str(given)] if chunk.prompt_token_texts is None else echoed_texts(chunk, given)
            start.text = "".join(texts)
            if self._num_echo_logprobs is not None:
                start.logprobs = self._columns(echoed_positions(chunk, texts, self._num_echo_logprobs), _Progress())
        if self._num_prompt_logprobs is not None:
            start.fields["prompt_logprobs"] = prompt_logprobs(chunk, self._num_prompt_logprobs)
        if self.prompt_token_ids is not None:
            start.fields["prompt_token_ids"] = self.prompt_token_ids[prompt]

    def add(self, prompt: int, index: int, choice: Choice) -> Iterable[Json]:
        start = _Start() if index in self._progress else self._take_start(prompt)
        progress = self._progress[index]
        progress.offset += len(start.text)
        chunk = {
            "index": index,
            "text": start.text + choice.text,
            "logprobs": self._logprobs(start, progress, choice),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }
        if self.prompt_token_ids is not None:
            chunk |= {"token_ids": choice.token_ids, "prompt_token_ids": None}
        chunk |= start.fields
        if self.stream:
            return [self._envelope.chunk(chunk)]
        progress.chunks.append(chunk)
        if choice.finish_reason:
            self._finished[index] = encoded(_join(progress.chunks))
            progress.chunks.clear()
        return []

    def finish(self) -> Iterable[Json]:
        return self._envelope.last_chunks()

    def result(self) -> Json:
        return self._envelope.response([self._finished[index] for index in sorted(self._finished)])

    def _take_start(self, prompt: int) -> _Start:
        start = self._starts[prompt]
        start.choices_left -= 1
        return start if start.choices_left else self._starts.pop(prompt)

    def _logprobs(self, start: _Start, progress: _Progress, choice: Choice) -> Json | None:
        if choice.logprobs is None:
            return None
        tokens = zip(choice.token_ids, choice.logprobs, strict=True)
        columns = self._columns(((id_, position[id_].decoded_token, position) for id_, position in tokens), progress)
        return {name: start.logprobs.get(name, []) + values for name, values in columns.items()}

    def _columns(self, tokens: Iterable[tuple[int, str, Position | None]], progress: _Progress) -> Json:
        """Takes each token's id, string and logprobs, and moves `progress` past the strings."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for id_, text, position in tokens:
            logprob = top = None
            if position:
                logprob = position[id_].logprob
                # If two tokens have the same text, the more likely one is kept.
                ranked = reversed(by_rank(position))
                top = encoded({token_name(*each, self._tokens_as_ids): each[1].logprob for each in ranked})
            row = f"token_id:{id_}" if self._tokens_as_ids else text, logprob, top, progress.offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            progress.offset += len(text)
        return columns


def _join(chunks: list[Json]) -> Json:
    first, last = chunks[0], chunks[-1]
    choice = first | {name: last[name] for name in ("finish_reason", "stop_reason")}
    choice["text"] = "".join(chunk["text"] for chunk in chunks)
    if "token_ids" in first:
        choice["token_ids"] = [id_ for chunk in chunks for id_ in chunk["token_ids"]]
    if first["logprobs"]:
        choice["logprobs"] = {
            name: [value for chunk in chunks for value in chunk["logprobs"][name]] for name in first["logprobs"]
        }
    return choice
