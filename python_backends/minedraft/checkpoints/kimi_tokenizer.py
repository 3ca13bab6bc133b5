"""Builds Kimi's tokenizer from its tiktoken.model, without running the code that comes with the checkpoint.

That code holds the pattern that splits text. transformers would use GPT-4's, and so give other tokens.
"""

import base64
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from minedraft.checkpoints.files import read_json

_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
_PATTERN = "|".join([r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"])
_RESERVED_TOKENS = 256  # they follow those of the file, and tokenizer_config.json names some of them


class _Converter(TikTokenConverter):  # type: ignore[misc]
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        lines = map(str.split, Path(tiktoken_url).read_text("utf-8-sig").strip().splitlines())
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


def read_kimi_tokenizer(folder: Path) -> Any:
    """Returns None if transformers can read the folder's tokenizer by itself."""
    vocabulary, settings = folder / "tiktoken.model", folder / "tokenizer_config.json"
    if vocabulary.exists() and "tokenization_kimi" in str(read_json(settings).get("auto_map")):
        return _convert(vocabulary, settings)
    if read_json(folder / "config.json").get("model_type") == "kimi_k2":  # AutoTokenizer fails on this config
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return None


def _convert(vocabulary: Path, settings: Path) -> Any:
    converter: Any = _Converter
    backend = converter(str(vocabulary), _PATTERN).converted()
    named, first = read_json(settings).get("added_tokens_decoder", {}), backend.get_vocab_size()
    for index in range(first, first + _RESERVED_TOKENS):
        token = named.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", True))])
    with tempfile.TemporaryDirectory() as converted:
        backend.save(f"{converted}/tokenizer.json")
        for file in (settings, *settings.parent.glob("chat_template.jinja")):
            Path(converted, file.name).symlink_to(file.resolve())
        return PreTrainedTokenizerFast.from_pretrained(converted)
