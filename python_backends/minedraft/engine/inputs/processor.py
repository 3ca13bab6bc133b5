"""Turns a prompt and its parameters into a `Request` that the engine can run."""

import ctypes
import random
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from minedraft.checkpoints.vocabulary import read_eos_ids
from minedraft.engine.inputs import limits
from minedraft.engine.inputs.grammar_check import GrammarCompiler
from minedraft.engine.inputs.parameters import SamplingParameters, parse_parameters
from minedraft.engine.inputs.served_tokenizer import load_served_tokenizer
from minedraft.engine.inputs.token_rules import token_rules
from minedraft.engine.outputs.detokenizer import Vocabulary
from minedraft.engine.outputs.request import OutputCallback, Request, ServedModel
from minedraft.errors import InvalidRequestError
from minedraft.protocol import Grammar, WorkerInfo
from minedraft.scheduling.prediction import Prediction
from minedraft.settings import EngineSettings, triton_model

# Prose has about 4 characters a token, so this many for each token of the context usually overflow it.
_PROBE_CHARACTERS_PER_TOKEN = 8
# The tokenizer needs about 150 bytes for each character, and glibc keeps them after they are freed.
_TRIM_ABOVE_CHARACTERS = 1 << 20


class InputProcessor:
    """Tokenizes prompts, and validates them against the target model."""

    def __init__(self, verifier: WorkerInfo, share_prefixes: bool, settings: EngineSettings | None = None) -> None:
        self._settings = settings = settings or EngineSettings()
        self._seeds = None if settings.seed is None else random.Random(settings.seed)
        folder = Path(verifier.folder)
        self.tokenizer, self.tokenizer_folder = load_served_tokenizer(settings, verifier.name, folder)
        # A tokenizer.json may carry truncation and padding settings from training.
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        eos_ids = read_eos_ids(folder, self.tokenizer)
        sizes = verifier.vocab_size, verifier.max_model_len
        self.model = ServedModel(Vocabulary(self.tokenizer), *sizes, eos_ids, share_prefixes, verifier.adapters)
        self.grammars = GrammarCompiler(str(self.tokenizer_folder), verifier.vocab_size)

    def parameters(self, raw: Mapping[str, Any]) -> SamplingParameters:
        """Parses a request's parameters, and applies the server's defaults and its cap on `max_tokens`."""
        parameters, cap = parse_parameters(raw, self._settings.default_sampling), self._settings.max_output_tokens
        if parameters.priority and self._settings.scheduling_policy != "priority":
            raise InvalidRequestError(
                f"priority is {parameters.priority}, but priority scheduling is not enabled; "
                "start the server with --scheduling-policy priority"
            )
        if parameters.lora_name or self.model.adapters:
            parameters = msgspec.structs.replace(parameters, lora_name=self._adapter(raw, parameters.lora_name))
        if cap and (parameters.max_tokens is None or parameters.max_tokens > cap):
            return msgspec.structs.replace(parameters, max_tokens=cap)
        return parameters

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike encode, the batch methods release the GIL, so the engine's loop keeps running.
        encode_batch = self.tokenizer.backend_tokenizer.encode_batch_fast
        ids: list[int] = encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        if len(text) > _TRIM_ABOVE_CHARACTERS:
            ctypes.CDLL(None).malloc_trim(0)
        return ids

    def decode(self, field: str, ids: list[int]) -> str:
        self._check_ids(field, ids)
        return str(self.tokenizer.backend_tokenizer.decode_batch([ids], skip_special_tokens=False)[0])

    def check_text_fits(self, field: str, text: str) -> None:
        """Refuses a very long text if its start already overflows the context, without tokenizing the rest."""
        context = self.model.max_model_len
        start = text[: _PROBE_CHARACTERS_PER_TOKEN * context]
        # The margin allows for the tokens near the cut, which may differ from those of the whole text.
        if len(text) > 2 * len(start) and len(self.encode(start, add_special_tokens=False)) > 1.25 * context + 64:
            raise self._too_long(field, f"more than {context}")

    def truncate(self, prompt: list[int], parameters: SamplingParameters) -> list[int]:
        """Applies `truncate_prompt_tokens`."""
        if (length := parameters.truncate_prompt_tokens) is None:
            return prompt
        room = 1 if parameters.max_tokens is None else parameters.max_tokens
        if length < 0 and (length := self.model.max_model_len - room) < 1:
            raise InvalidRequestError("truncate_prompt_tokens is -1, and max_tokens leaves no room for a prompt")
        return prompt[:length] if parameters.truncation_side == "right" else prompt[-length:]

    def request(
        self,
        field: str,
        prompt: list[int],
        parameters: SamplingParameters,
        stream: bool,
        on_output: OutputCallback,
    ) -> Request:
        """Validates a prompt, compiles its grammar if it has one, and builds the request."""
        self.check(field, prompt, parameters)
        if self._seeds and parameters.seed is None:
            parameters = msgspec.structs.replace(parameters, seed=self._seeds.getrandbits(64))
        model, encode = self.model, partial(self.encode, add_special_tokens=False)
        rules = token_rules(parameters, encode, model.vocab_size, model.end_ids(parameters) | model.eos_ids)
        expected = parameters.prediction
        tokens = encode(expected) if isinstance(expected, str) else list(expected)
        prediction = Prediction(tokens) if tokens else None
        return Request(model, prompt, parameters, stream, on_output, self._grammar(parameters), rules, prediction)

    def check(self, field: str, prompt: list[int], parameters: SamplingParameters) -> None:
        """Raises if the prompt or parameters do not suit the model. `field` names the prompt's input in errors."""
        if not prompt:
            raise InvalidRequestError(f"{field} is empty")
        if len(prompt) + (parameters.max_tokens != 0) > self.model.max_model_len:
            raise self._too_long(field, str(len(prompt)))
        if parameters.prompt_logprobs is not None:
            entries = len(prompt) * (1 + parameters.prompt_logprobs)
            limits.check("prompt_logprobs", entries, limits.MAX_PROMPT_LOGPROBS, "entries for this prompt")
        self._check_ids(field, prompt)
        self._check_ids("stop_token_ids", parameters.stop_token_ids)
        self._check_ids("allowed_token_ids", parameters.allowed_token_ids)
        self._check_ids("prediction", () if isinstance(parameters.prediction, str) else parameters.prediction)
        self._check_ids("logit_bias", list(parameters.logit_bias))
        if parameters.min_tokens and len({*parameters.stop_token_ids, *self.model.eos_ids}) >= self.model.vocab_size:
            raise InvalidRequestError("min_tokens cannot be met: stop_token_ids names every token")

    def _adapter(self, raw: Mapping[str, Any], lora_name: str | None) -> str | None:
        """Returns the adapter that `lora_name` or else `model` names. A misspelt name must not get the base model."""
        field, name = ("lora_name", lora_name) if lora_name else ("model", raw.get("model"))
        if name in (adapters := self.model.adapters):
            return str(name)
        own = [triton_model(self._settings.triton_model_name, role) for role in ("orchestrator", "oneshot", "ensemble")]
        if field == "model" and name in (None, "", self._settings.served_model_name, *own):
            return None
        served = f"this server has {', '.join(map(repr, adapters))}" if adapters else "see --lora-modules"
        raise InvalidRequestError(f"{field} is '{name!s:.200}', and there is no such adapter; {served}")

    def _grammar(self, parameters: SamplingParameters) -> Grammar | None:
        if (constraint := parameters.structured_outputs) is None:
            return None
        if not (end_ids := tuple(self.model.end_ids(parameters))):
            raise InvalidRequestError(f"{constraint.field} needs a token to end with, and ignore_eos leaves none")
        return self.grammars.compile(constraint, end_ids)

    def _too_long(self, field: str, count: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{field} has {count} tokens, which leaves no room for an answer "
            f"in the context of {self.model.max_model_len}"
        )

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        for id_ in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id_ < self.model.vocab_size:
                raise InvalidRequestError(
                    f"{field} has the token id {id_}; ids run from 0 to {self.model.vocab_size - 1}"
                )
