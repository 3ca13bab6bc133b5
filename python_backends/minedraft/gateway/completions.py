"""/v1/completions."""

from collections import Counter
from collections.abc import Iterable

from minedraft.gateway.bodies import MOST_PROMPTS, CompletionBody, converted
from minedraft.gateway.errors import invalid
from minedraft.gateway.job import Job, Json, by_rank
from minedraft_client import Choice, Parameters


class CompletionJob(Job):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, body: CompletionBody, parameters: Parameters) -> None:
        several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        prompts: list[str | list[int]] = [
            each if isinstance(each, str) else converted(each, list[int], "prompt")
            for each in (body.prompt if several else [body.prompt])
        ]
        if len(prompts) > MOST_PROMPTS:
            raise invalid("prompt", f"has {len(prompts)} prompts; the limit is {MOST_PROMPTS}")
        if body.echo and ("logprobs" in parameters or not all(isinstance(each, str) for each in prompts)):
            raise invalid("echo", "is supported only for text prompts, without logprobs")
        super().__init__(model, body, prompts, parameters)
        self._echoes = [str(each) if body.echo else "" for each in prompts]
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def whole_choice(self, prompt: int, index: int, choice: Choice) -> Json:
        echo = "" if index in self._begun else self._echoes[prompt]
        self._begun.add(index)
        return {
            "index": index,
            "text": echo + choice.text,
            "logprobs": self._logprobs(index, choice),
            "finish_reason": choice.finish_reason,
        }

    def chunk_choices(self, prompt: int, index: int, choice: Choice) -> Iterable[Json]:
        return [self.whole_choice(prompt, index, choice)] if choice.token_ids else []

    def _logprobs(self, index: int, choice: Choice) -> Json | None:
        if choice.logprobs is None:
            return None
        picked = [position[token] for position, token in zip(choice.logprobs, choice.token_ids, strict=True)]
        offsets = []
        for entry in picked:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry.decoded_token)
        return {
            "tokens": [entry.decoded_token for entry in picked],
            "token_logprobs": [entry.logprob for entry in picked],
            # Of two tokens with one text, the likelier stays.
            "top_logprobs": [
                {entry.decoded_token: entry.logprob for entry in reversed(by_rank(position))}
                for position in choice.logprobs
            ],
            "text_offset": offsets,
        }
