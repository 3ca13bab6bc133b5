"""`minedraft generate --file`: answers a file's prompts, and writes one JSON line for each."""

import argparse
import difflib
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO, cast

from tqdm import tqdm

from minedraft.cli.client import parameters_from, prompt_from, summary
from minedraft.cli.common import report
from minedraft.engine.inputs.parameters import ALIASES, PARAMETER_NAMES
from minedraft.prompt_files import PromptRecord
from minedraft_client import Client, ClientError, Completion, InvalidRequestError, Parameters, UnavailableError

# A record may also hold its parameters in an object, under the name that Triton or vLLM gives it.
_NESTED_KEYS = ("parameters", "sampling_parameters", "sampling_params")
_RESULT_KEYS = ("text", "texts", "finish_reason", "prompt_tokens", "output_tokens", "choice_logprobs", "error")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_COUNTS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "min_tokens", "top_k", "seed")
_KEPT_PREFIX = "input_"
_MAX_NOTES = 20
_CRASHED_THE_VERIFIER = "times in its passes"  # in the one UNAVAILABLE error that the prompt itself causes


def notes_on_keys(records: list[PromptRecord]) -> list[str]:
    """Says which of the records' keys do not reach the server, and which look like a misspelt parameter."""
    places: dict[str, str] = {}
    for record in records:
        for key in _flattened(record.fields):
            if key not in PARAMETER_NAMES and key != "id":
                places.setdefault(key, record.place)
    notes, copied = [], []
    for key, place in places.items():
        if key in _RESULT_KEYS:
            notes.append(f'{place}: the result has its own "{key}", so the record\'s is kept as "{_KEPT_PREFIX}{key}".')
        elif similar := difflib.get_close_matches(key[:80].lower(), PARAMETER_NAMES, n=1, cutoff=0.78):
            notes.append(f'{place}: "{key}" is not a parameter, and has no effect. Did you mean "{similar[0]}"?')
        else:
            copied.append(f'"{key[:80]}"')
    if copied:
        notes.append(f"Not parameters, so only copied to the output: {', '.join(copied[:_MAX_NOTES])}.")
    return notes


def answer_all(client: Client, records: list[PromptRecord], arguments: argparse.Namespace, output: TextIO) -> int:
    """Writes one JSON line for each prompt, in the file's order, and returns how many were answered.

    A prompt that fails does not stop the others, unless the server is unavailable.
    """
    started, answers, flags = time.monotonic(), [], parameters_from(vars(arguments))
    progress = tqdm(total=len(records), unit="prompt", file=sys.stderr)

    def answer(record: PromptRecord) -> Completion | ClientError:
        try:
            return client.generate(prompt_from(record.prompt, arguments), **_parameters(record, flags))
        except UnavailableError as error:
            if _CRASHED_THE_VERIFIER in str(error):
                return error
            raise
        except ClientError as error:
            return error
        finally:
            progress.update()

    pool = ThreadPoolExecutor(arguments.concurrency)
    try:
        for record, result in zip(records, pool.map(answer, records), strict=True):
            if isinstance(result, ClientError):
                progress.write(f"{record.place}: {result}", file=sys.stderr)
            else:
                answers.append(result)
            line = json.dumps(_line(record, result), ensure_ascii=False)
            progress.write(line.encode(errors="backslashreplace").decode(), file=output)
            output.flush()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        progress.close()
    report(f"[{len(answers)} of {len(records)} prompts answered; {summary(answers, time.monotonic() - started)}]")
    return len(answers)


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    flat = dict(fields)
    for key in _NESTED_KEYS:
        if isinstance(fields.get(key), dict):
            flat |= flat.pop(key)
    return flat


def _parameters(record: PromptRecord, flags: Parameters) -> Parameters:
    """The record's parameters, and the flags that it does not override. An empty cell or a null overrides nothing."""
    own = {
        key: _with_decimal_point(key, value) if isinstance(value, str) else value
        for key, value in _flattened(record.fields).items()
        if (key in PARAMETER_NAMES or key == "id")
        and value != ""
        and (value is not None or ALIASES.get(key, key) == "max_tokens")  # where null means no limit
    }
    overridden = {ALIASES.get(key, key) for key in own}
    return cast(Parameters, {key: value for key, value in flags.items() if key not in overridden} | own)


def _with_decimal_point(key: str, text: str) -> str:
    """Reads a number as a spreadsheet writes it in a locale with a decimal comma."""
    if key in _FRACTIONS:
        return text.replace(",", ".")
    if key in _COUNTS and re.fullmatch(r"\d{1,3}\.000", text):
        raise InvalidRequestError(f"{key} is {text}, which has two meanings; write only digits")
    return text


def _line(record: PromptRecord, result: Completion | ClientError) -> dict[str, Any]:
    line: dict[str, Any] = {}
    for key, value in record.fields.items():
        if key in _RESULT_KEYS:
            while key in record.fields:
                key = _KEPT_PREFIX + key
        line[key] = value
    line["prompt" if isinstance(record.prompt, str) else "messages"] = record.prompt
    if isinstance(result, ClientError):
        return line | {"error": str(result)}
    line.update(
        text=result.text,
        finish_reason=result.finish_reason,
        prompt_tokens=result.prompt_tokens,
        output_tokens=result.output_tokens,
    )
    if len(result.choices) > 1:
        line["texts"] = [choice.text for choice in result.choices]
    if result.choices[0].logprobs is not None:
        line["choice_logprobs"] = [
            [
                [{"id": id_, "token": each.decoded_token, "logprob": each.logprob} for id_, each in position.items()]
                for position in choice.logprobs or ()
            ]
            for choice in result.choices
        ]
    return line
