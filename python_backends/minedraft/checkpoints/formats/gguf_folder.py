"""Presents a GGUF file as a model's folder, so that everything but the reading of weights treats it like any other.

The folder is in the user's cache. It has a config.json, the tokenizer, a link to the file, and an index of its
tensors. Parsing a GGUF file's vocabulary takes seconds, which only the first start then spends.
"""

import hashlib
import json
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from minedraft.checkpoints.files import file_error, reason_of
from minedraft.checkpoints.formats import gguf_model
from minedraft.checkpoints.formats.ggml import FORMATS
from minedraft.checkpoints.formats.gguf_tensors import FLOATS, INDEX
from minedraft.errors import StartupError

logger = logging.getLogger(__name__)

_ROPE_FACTORS = "rope_freqs.weight"
_EOS_KEYS = ("eos", "eot", "eom")
# llama.cpp also ends a turn at these, because many files name only one of a model's EOS tokens.
_EOS_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>")
# The ways to cut text before BPE (tokenizer.ggml.pre) that come out as in the original tokenizer.
_PRE_TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "llama3", "llama-v3", "qwen2", "deepseek-r1-qwen", "tekken")


def gguf_folder(name: str, file: Path) -> Path:
    """Returns the folder for `file`, and writes it first if the file is new or has changed. `name` is for errors."""
    try:
        file, status = file.resolve(), file.stat()
    except OSError as error:
        raise file_error(file, error.strerror or reason_of(error)) from None
    code = [Path(module).read_bytes() for module in (__file__, gguf_model.__file__)]
    digest = hashlib.sha256(repr((file, status.st_size, status.st_mtime_ns, code)).encode()).hexdigest()
    root = _root()
    folder = root / digest[:16]
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as parent:
            _write(name, file, Path(parent, "folder"))
            Path(parent, "folder").rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or else another process has just written it
            raise StartupError(
                f"Cannot write the config of '{name}' to {root}: {reason_of(error)}. "
                "Set XDG_CACHE_HOME to a writable folder."
            ) from None
    return folder


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minedraft" / "gguf"


def _write(name: str, file: Path, folder: Path) -> None:
    try:
        reader = gguf.GGUFReader(file)
        metadata = {key: field.contents() for key, field in reader.fields.items() if len(field.data) == 1}
    except Exception as error:  # numpy raises various types for a truncated file
        raise file_error(file, f"it is not a whole GGUF file ({reason_of(error)})") from None
    if reader.byte_order != "I":
        raise file_error(file, "it is big-endian")
    if metadata.get("split.count", 1) > 1:
        raise file_error(file, "it is one part of a split GGUF file; join them with llama-gguf-split --merge")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    shapes = {key: tuple(tensor.shape[::-1].tolist()) for key, tensor in tensors.items()}
    try:
        factors = tensors.pop(_ROPE_FACTORS).data if _ROPE_FACTORS in tensors else None
        config = gguf_model.model_config(name, metadata, shapes, factors)
    except KeyError as error:
        raise file_error(file, f"it lacks {error.args[0]}") from None
    index = {}
    for key, tensor in tensors.items():
        if (kind := tensor.tensor_type.name) not in (*FORMATS, *FLOATS):
            raise file_error(file, f"its tensor {key} is {kind}, and only {', '.join((*FORMATS, *FLOATS))} are read")
        if (own_name := gguf_model.tensor_name(key, config["model_type"])) is None:
            raise file_error(file, f"its tensor {key} would go unused")
        index[own_name] = [kind, shapes[key], int(tensor.data_offset), int(tensor.n_bytes)]
    folder.mkdir()
    (folder / "model.gguf").symlink_to(file)
    (folder / INDEX).write_text(json.dumps(index))
    config |= _precision(metadata, list(tensors.values()))
    config["eos_token_id"] = _write_tokenizer(name, metadata, config["vocab_size"], folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _precision(metadata: dict[str, Any], tensors: list[Any]) -> dict[str, Any]:
    """The config's dtype, which must hold the unquantised matrices exactly, and its quantisation."""
    kinds = {tensor.tensor_type.name for tensor in tensors if len(tensor.shape) > 1}
    # Norms and biases are stored in float32, and their values show which dtype the model had.
    vectors = [torch.tensor(each.data) for each in tensors if len(each.shape) == 1 and each.tensor_type.name == "F32"]
    half, brain = (all(each.to(to).float().equal(each) for each in vectors) for to in (torch.float16, torch.bfloat16))
    dtype = "float32" if kinds == {"F32"} else "float16" if "F16" in kinds or (half and not brain) else "bfloat16"
    names = {each.value: re.sub("^(MOSTLY|ALL)_", "", each.name) for each in gguf.LlamaFileType}
    bits = 8 * sum(int(each.n_bytes) for each in tensors) / sum(int(each.n_elements) for each in tensors)
    file_type = names.get(metadata.get("general.file_type", -1), "+".join(sorted(kinds)))
    quantisation = {"quant_method": "gguf", "file_type": file_type, "bits_per_weight": bits}
    return {"dtype": dtype, "quantization_config": quantisation}


def _write_tokenizer(name: str, metadata: dict[str, Any], vocab_size: int, folder: Path) -> list[int]:
    """Saves the file's tokenizer, unless it would differ from the original. Returns the EOS ids."""
    ids = [metadata[key] for each in _EOS_KEYS if (key := f"tokenizer.ggml.{each}_token_id") in metadata]
    splitting = metadata.get("tokenizer.ggml.pre")
    try:
        if metadata.get("tokenizer.ggml.model") == "gpt2" and splitting not in _PRE_TOKENIZERS:
            raise ValueError(f"its tokenizer.ggml.pre is {splitting!r}")
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, gguf_file="model.gguf")
    except Exception as error:  # the converter raises various types
        logger.warning("WARNING: '%s' needs --tokenizer, because its own cannot be read: %s.", name, reason_of(error))
        return list(dict.fromkeys(ids))
    if splitting == "smollm":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    # A family's class adds its usual special tokens even if the file lacks them, and rebuilds its parts on loading.
    own = json.loads(tokenizer.backend_tokenizer.to_str())
    own["added_tokens"] = [each for each in own["added_tokens"] if each["id"] < vocab_size]
    backend = Tokenizer.from_str(json.dumps(own))
    roles = {
        f"{role}_token": backend.id_to_token(metadata[key])
        for role in ("bos", "eos")
        if (key := f"tokenizer.ggml.{role}_token_id") in metadata
    }
    template = metadata.get("tokenizer.chat_template")
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles).save_pretrained(folder)
    special = {each["content"]: each["id"] for each in own["added_tokens"]}
    return list(dict.fromkeys([*ids, *(special[token] for token in _EOS_TOKENS if token in special)]))
