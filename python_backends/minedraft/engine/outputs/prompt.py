"""What a response says about the prompt: the logprob and the text of each token."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from minedraft.engine.outputs.detokenizer import Detokenizer, Vocabulary
from minedraft.engine.outputs.token_text import TokenText, TokenTextStream
from minedraft.errors import WorkerError
from minedraft.protocol import TokenLogprobs
from minedraft.sampling.unpacking import chosen_logprobs, unpack_logprobs


class PromptLogprobs:
    """The logprobs of a prompt's tokens after the first. They stay packed, at 8 bytes each, until they are sent."""

    def __init__(self, prompt: list[int], num_top: int) -> None:
        self._prompt, self._num_top = prompt, num_top
        self._chunks: list[NDArray[np.int32]] = []
        self._end = 1  # of the tokens that are scored

    @property
    def complete(self) -> bool:
        return self._end == len(self._prompt)

    def add(self, packed: bytes, num_tokens: int) -> None:
        """Takes the scores of the next tokens. Raises if the model's logits were not finite."""
        chunk = np.frombuffer(packed, np.int32).reshape(num_tokens, -1)
        if (invalid := np.isnan(chosen_logprobs(chunk))).any():
            raise WorkerError(f"the model's logits for prompt token {self._end + invalid.argmax() + 1} are not finite")
        self._chunks.append(chunk)
        self._end += num_tokens

    def __iter__(self) -> Iterator[TokenLogprobs]:
        start = 1
        for chunk in self._chunks:
            yield from unpack_logprobs(chunk, self._prompt[start : start + len(chunk)], self._num_top)
            start += len(chunk)


def prompt_texts(vocabulary: Vocabulary, prompt: list[int]) -> list[TokenText]:
    """Returns what each token adds to the decoded prompt, special tokens included."""
    stream = TokenTextStream(Detokenizer(vocabulary, [], skip_special=False), (), include_stop=False)
    for token in prompt:
        stream.push(token)
    return stream.take_tokens(final=True)
