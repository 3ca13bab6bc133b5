"""Loads tokenizers and end-of-sequence ids, and compares two vocabularies."""

import sys
from pathlib import Path
from typing import Any

from minedraft.checkpoints.files import read_json
from minedraft.checkpoints.tokenizer_files import read_tokenizer, same_vocabulary_files
from minedraft.errors import StartupError

# gpt-oss, Gemma 4, GLM and Llama 3 end a turn with one of these when they wait for a tool's result.
_CALL_END_TOKENS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>")


def load_tokenizer(name: str, folder: Path) -> Any:
    return read_tokenizer(name, folder)


def read_eos_ids(folder: Path, tokenizer: Any) -> frozenset[int]:
    """Returns the ids that end an output.

    They are the EOS ids of generation_config.json, or else config.json, together with the tokenizer's EOS and the
    tokens that end an assistant's turn in the chat template. A fine-tune often keeps its base model's config files.
    """
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config
    named = [each.get("eos_token_id") for each in (read_json(folder / "generation_config.json"), config, text)]
    ids: int | list[int] = next((ids for ids in named if ids not in (None, [])), [])
    # A tokenizer may have ids that the model cannot produce.
    vocab_size = text.get("vocab_size") or sys.maxsize
    others = [
        id_ for id_ in (tokenizer.eos_token_id, *_turn_end_ids(tokenizer)) if id_ is not None and id_ < vocab_size
    ]
    return frozenset([*(ids if isinstance(ids, list) else [ids]), *others])


def _turn_end_ids(tokenizer: Any) -> list[int]:
    """The special tokens with which the chat template ends an assistant's answer or its tool calls."""
    marker = "minedraft_answer"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": marker}]
    try:
        _, found, tail = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(marker)
    except Exception:  # there is no template, or it needs other messages
        return []
    source, tail = str(tokenizer.chat_template), tail.lstrip() if found else ""
    return [
        id_
        for id_, token in tokenizer.added_tokens_decoder.items()
        if token.special
        and (tail.startswith(token.content) or (token.content in _CALL_END_TOKENS and token.content in source))
    ]


def check_same_vocabulary(
    target_name: str, target: Any, target_folder: Path, draft_name: str, draft_folder: Path
) -> None:
    """Raises StartupError if an id means different tokens in two tokenizers. Either may have extra ids.

    `target` is the tokenizer in `target_folder`. The drafter's is loaded only if its files differ.
    """
    if same_vocabulary_files(target_folder, draft_folder):
        return
    draft = load_tokenizer(draft_name, draft_folder)
    target_tokens, draft_tokens = ({id_: token for token, id_ in each.get_vocab().items()} for each in (target, draft))
    differing = min(
        (id_ for id_ in target_tokens.keys() & draft_tokens.keys() if target_tokens[id_] != draft_tokens[id_]),
        default=None,
    )
    if differing is not None:
        raise StartupError(
            f"'{draft_name}' cannot draft for '{target_name}': their vocabularies differ, first at id {differing} "
            f"({draft_tokens[differing]!r} against {target_tokens[differing]!r}). "
            "Choose a drafter with the same tokenizer."
        )
