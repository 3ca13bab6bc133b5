"""From a prompt and parameters to a request that the engine can run, or the reason why not."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from minedraft.checkpoints.vocabulary import load_tokenizer, read_eos_ids
from minedraft.engine.grammar_trial import tried_grammar
from minedraft.engine.parameters import SamplingParameters
from minedraft.engine.request import Output, Request, ServedModel
from minedraft.engine.text import Vocabulary
from minedraft.errors import InvalidRequestError
from minedraft.protocol import Grammar, WorkerInfo


class Intake:
    def __init__(self, verifier: WorkerInfo, share_prefixes: bool) -> None:
        self._folder = folder = Path(verifier.folder)
        self.tokenizer = load_tokenizer(verifier.name, folder)
        # A tokenizer.json may carry settings from training.
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        eos_ids = read_eos_ids(folder, self.tokenizer)
        self.model = ServedModel(
            Vocabulary(self.tokenizer), verifier.vocab_size, verifier.max_model_len, eos_ids, share_prefixes
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL, which the engine's loop needs meanwhile.
        ids: list[int] = self.tokenizer.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return ids

    def request(
        self,
        field: str,
        prompt: list[int],
        parameters: SamplingParameters,
        stream: bool,
        deliver: Callable[[Request, Output], None],
    ) -> Request:
        self.check(field, prompt, parameters)
        return Request(self.model, prompt, parameters, stream, deliver, self._grammar(parameters))

    def check(self, field: str, prompt: list[int], parameters: SamplingParameters) -> None:
        """`field` is the input that the prompt came from."""
        if not prompt:
            raise InvalidRequestError(f"{field} is empty")
        if len(prompt) >= self.model.max_model_len:
            raise InvalidRequestError(
                f"{field} has {len(prompt)} tokens, which leaves no room for an answer "
                f"in the context of {self.model.max_model_len}"
            )
        self._check_ids(field, prompt)
        self._check_ids("stop_token_ids", parameters.stop_token_ids)
        self._check_ids("logit_bias", list(parameters.logit_bias))
        if parameters.min_tokens and len({*parameters.stop_token_ids, *self.model.eos_ids}) >= self.model.vocab_size:
            raise InvalidRequestError("min_tokens cannot be met: stop_token_ids names every token")

    def _grammar(self, parameters: SamplingParameters) -> Grammar | None:
        if (constraint := parameters.structured_outputs) is None:
            return None
        if not (end_ids := tuple(self.model.end_ids(parameters))):
            raise InvalidRequestError(f"{constraint.field} needs a token to end with, and ignore_eos leaves none")
        target = str(self._folder), self.model.vocab_size
        return Grammar(secrets.randbits(63), tried_grammar(constraint, *target), end_ids, *target)

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        for id_ in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id_ < self.model.vocab_size:
                raise InvalidRequestError(
                    f"{field} has the token id {id_}; ids run from 0 to {self.model.vocab_size - 1}"
                )
