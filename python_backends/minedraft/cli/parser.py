"""An argument parser that takes the forms of vLLM's command line."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from minedraft.cli import vllm_flags
from minedraft.cli.common import size
from minedraft.cli.config_file import read_flags
from minedraft.errors import MineDraftError

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[^=\s]+)?)(?:=(.*))?", re.DOTALL)  # name, dotted keys, value
_CONFIG_FLAGS = ("--config", "--model-json")


class CommandParser(argparse.ArgumentParser):
    """Accepts underscores in a flag's name, and a JSON object's keys as in `--speculative-config.method mtp`.

    If the command has --config, it also reads that file and judges vLLM's other flags. The notes about flags that have
    no effect are in the result's `notes`.
    """

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(args)
        end = words.index("--") if "--" in words else len(words)
        try:
            flags = self._merge_dotted_keys([*self._config_words(words[:end]), *self._respell(words[:end])])
            flags, notes = self._judge_vllm_flags(flags) if self._has("--config") else (flags, [])
        except (MineDraftError, vllm_flags.RefusedError) as error:
            self.exit(2, f"{self.prog}: error: {error}\n")
        namespace, rest = super().parse_known_args([*flags, *words[end:]], namespace)
        namespace.notes = notes
        return namespace, rest

    def _has(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def _is_switch(self, flag: str) -> bool:
        if self._has(flag):
            return self._option_string_actions[flag].nargs == 0
        return vllm_flags.takes_value(flag) is False

    def _config_words(self, words: list[str]) -> list[str]:
        """The words that the config file stands for. They go first, so that the command line overrides them."""
        files = [
            value
            for flag, value in _flags_with_values(list(self._respell(words)))
            if flag in _CONFIG_FLAGS and self._has(flag) and value is not None
        ]
        if len(files) > 1:
            raise MineDraftError("Give only one config file.")
        # The last word ends any list of values, which would otherwise take in a positional argument.
        return [*self._respell(read_flags(files[0], self._is_switch)), f"--config={files[0]}"] if files else []

    def _respell(self, words: Sequence[str]) -> Iterator[str]:
        for word in words:
            if self._has("--config") and re.fullmatch(r"-O\d", word):
                word = f"-O={word[2]}"
            if match := _FLAG.fullmatch(word):
                flag = match[1].replace("_", "-")
                if self._has("--config") and not self._has(flag):
                    flag = vllm_flags.RENAMED.get(flag, flag)
                if self._has("--config") or self._has(flag):  # any other word may be a prompt
                    word = flag + word[match.end(1) :]
            yield word

    def _merge_dotted_keys(self, words: list[str]) -> list[str]:
        """Replaces each `--flag.key value` by `--flag JSON`, whose object also has the flag's earlier keys."""
        merged: list[str] = []
        remaining = iter(words)
        for word in remaining:
            match = _FLAG.fullmatch(word)
            if not (match and match[2] and (self._has("--config") or self._has(match[1]))):
                merged.append(word)
                continue
            flag, keys = match[1], match[2][1:].split(".")
            if (text := next(remaining, None) if match[3] is None else match[3]) is None:
                raise MineDraftError(f"{word} needs a value.")
            earlier = [value for name, value in _flags_with_values(merged) if name == flag and value]
            whole = _parse_value(earlier[-1]) if earlier else {}
            if not isinstance(whole, dict):
                raise MineDraftError(f"{flag} must be a JSON object, not '{earlier[-1]}'.")
            _set_key(whole, keys, text)
            merged.append(f"{flag}={json.dumps(whole)}")
        return merged

    def _judge_vllm_flags(self, words: list[str]) -> tuple[list[str], list[str]]:
        """Returns the words without the flags that this parser lacks, and the notes. Raises with every refusal."""
        kept, notes, refusals = [], [], []
        pending = words[::-1]
        while pending:
            match = _FLAG.fullmatch(word := pending.pop())
            if not match or self._has(match[1]) or self._has(word[:2]):  # the last is a form such as -k3
                kept.append(word)
                continue
            flag, value = match[1], match[3]
            if value is None and not self._is_switch(flag):
                values: list[str] = []
                while pending and not _FLAG.fullmatch(pending[-1]) and (not values or _takes_list(flag)):
                    values.append(pending.pop())
                value = " ".join(values) if values else None
            try:
                notes.append(vllm_flags.judge(flag, value, self._option_string_actions))
            except vllm_flags.RefusedError as error:
                refusals.append(str(error))
        if refusals:
            raise vllm_flags.RefusedError("\n".join(dict.fromkeys(refusals)))
        return kept, list(dict.fromkeys(filter(None, notes)))


def _takes_list(flag: str) -> bool:
    return flag.endswith(("-sizes", "-patterns", "-domains", "-modules"))


def _flags_with_values(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yields each flag, with the text after its "=" or else the next word."""
    for word, following in zip(words, [*words[1:], None], strict=False):
        if (match := _FLAG.fullmatch(word)) and not match[2]:
            yield match[1], following if match[3] is None else match[3]


def _parse_value(text: str) -> Any:
    for parse in (json.loads, size):
        with contextlib.suppress(ValueError, RecursionError, argparse.ArgumentTypeError):
            return parse(text)
    return text


def _set_key(whole: dict[str, Any], keys: list[str], text: str) -> None:
    """Sets a nested key. If the last one ends in "+", the comma-separated values are appended to its list."""
    *parents, last = keys
    for key in parents:
        if not isinstance(whole.get(key), dict):
            whole[key] = {}
        whole = whole[key]
    if last.endswith("+"):
        before = whole.get(last[:-1])
        whole[last[:-1]] = [*(before if isinstance(before, list) else ()), *text.split(",")]
    else:
        whole[last] = _parse_value(text)
