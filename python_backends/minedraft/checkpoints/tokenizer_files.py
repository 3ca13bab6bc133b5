"""Loads a checkpoint's tokenizer. If that fails, finds the file that is at fault."""

import contextlib
import filecmp
import tempfile
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from minedraft.checkpoints.files import file_error, read_json, reason_of
from minedraft.checkpoints.kimi_tokenizer import read_kimi_tokenizer
from minedraft.errors import StartupError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt")
# A tokenizer can be loaded without any one of these.
_SETTINGS_FILES = (
    "chat_template.jinja",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "config.json",
)


def read_tokenizer(name: str, folder: Path) -> Any:
    """Returns a fast tokenizer whose chat templates compile. Raises StartupError, which names the file, otherwise."""
    try:
        tokenizer = _load(folder)
    except Exception as error:  # anything from a missing file to a missing converter
        files = " or ".join(_files_at_fault(folder))
        source = f" from its {files}" if files else ", which has no tokenizer.json or tokenizer.model"
        raise StartupError(f"Cannot load the tokenizer of '{name}'{source}: {reason_of(error)}.") from error
    if not _is_usable(tokenizer):
        raise StartupError(f"'{name}' has no usable tokenizer: it needs a tokenizer.json or a tokenizer.model.")
    _check_chat_templates(folder, tokenizer)
    return tokenizer


def same_vocabulary_files(first: Path, second: Path) -> bool:
    """Whether two folders have identical copies of every file that can give a token its id."""
    names = {*_VOCABULARY_FILES, *_SETTINGS_FILES} - {"config.json", "chat_template.jinja"}
    present = [name for name in names if (first / name).exists() or (second / name).exists()]
    identical, _, _ = filecmp.cmpfiles(first, second, present, shallow=False)
    return bool(present) and identical == present


def _load(folder: Path) -> Any:
    tokenizer = read_kimi_tokenizer(folder) or AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if _is_usable(tokenizer):
        tokenizer.decode(tokenizer.encode("a"))  # some settings are first read here
    return tokenizer


def _is_usable(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.all_special_ids)


def _files_at_fault(folder: Path) -> list[str]:
    """The file of settings without which the tokenizer loads, or else the vocabulary. transformers names no file."""
    present = [name for name in (*_VOCABULARY_FILES, *_SETTINGS_FILES) if (folder / name).exists()]
    for name in present:
        if name.endswith(".json"):
            read_json(folder / name)
    for left_out in (name for name in present if name in _SETTINGS_FILES):
        with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as copy:
            for name in set(present) - {left_out}:
                Path(copy, name).symlink_to((folder / name).resolve())
            if _is_usable(_load(Path(copy))):
                return [left_out]
    return ["tokenizer.json"] if "tokenizer.json" in present else [n for n in present if n in _VOCABULARY_FILES]


def _check_chat_templates(folder: Path, tokenizer: Any) -> None:
    given = tokenizer.chat_template
    for name, template in given.items() if isinstance(given, dict) else [("default", given)] if given else ():
        own_file = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        file = own_file if own_file.exists() else folder / "tokenizer_config.json"
        if not isinstance(template, str):
            raise file_error(file, "its chat_template is not text")
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, tokenize=False)
        except TemplateSyntaxError as error:
            raise file_error(file, f"line {error.lineno} of the chat template is wrong ({reason_of(error)})") from None
        except Exception:  # it compiles, and may need other messages or arguments
            continue
