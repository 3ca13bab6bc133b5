"""Tokenizers, end-of-sequence ids, and whether two models speak the same tokens."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from minedraft.errors import StartupError


def load_tokenizer(name: str, folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # anything from a missing file to a missing converter
        raise StartupError(f"Cannot load the tokenizer of '{name}': {str(error).strip().splitlines()[0]}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise StartupError(f"'{name}' has no usable tokenizer: it needs a tokenizer.json or a tokenizer.model.")
    return tokenizer


def read_eos_ids(folder: Path, tokenizer: Any) -> frozenset[int]:
    """Those of generation_config.json; without any, those of config.json or the tokenizer."""
    files = [folder / "generation_config.json", folder / "config.json"]
    named = [json.loads(file.read_bytes()).get("eos_token_id") for file in files if file.is_file()]
    ids: int | list[int] = next((ids for ids in (*named, tokenizer.eos_token_id) if ids not in (None, [])), [])
    return frozenset(ids if isinstance(ids, list) else [ids])


def check_same_vocabulary(target_name: str, target: Any, draft_name: str, draft: Any) -> None:
    """Either tokenizer may have more tokens at its end; the ids that they share must agree."""
    ours, theirs = ({id_: token for token, id_ in each.get_vocab().items()} for each in (target, draft))
    differing = min((id_ for id_ in ours.keys() & theirs.keys() if ours[id_] != theirs[id_]), default=None)
    if differing is not None:
        raise StartupError(
            f"'{draft_name}' cannot draft for '{target_name}': their vocabularies differ, first at id {differing} "
            f"({theirs[differing]!r} against {ours[differing]!r}). Choose a drafter with the same tokenizer."
        )
