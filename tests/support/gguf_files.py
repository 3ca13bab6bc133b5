"""Writes GGUF files with the gguf package, as llama.cpp's converter lays them out."""

import re

import gguf
import numpy as np
import torch

from support import models

# The package cannot quantise to these, so they get random blocks. For each: the bytes that are a float16 scale, and a
# size for it that gives weights of about 1.
_RANDOM_BLOCKS = {
    "Q4_K": {0: 1 / 200, 2: 1 / 27},
    "Q5_K": {0: 1 / 400, 2: 1 / 26},
    "Q6_K": {208: 1 / 1400},
    "IQ4_NL": {0: 1 / 70},
    "IQ4_XS": {0: 1 / 1300},
}
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def use_cache(monkeypatch, folder):
    """Keeps the folders that stand for GGUF files out of the user's cache."""
    monkeypatch.setattr("minedraft.checkpoints.formats.gguf_folder._root", lambda: folder / "cache")


def quantise(weight, kind):
    """Returns the blocks of a float32 array, as bytes."""
    if kind not in _RANDOM_BLOCKS:
        return gguf.quantize(weight, gguf.GGMLQuantizationType[kind])
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    random = np.random.default_rng(weight.flat[:4].view(np.uint32))
    blocks = random.integers(0, 256, (weight.size // weights, size), np.uint8)
    for start, scale in _RANDOM_BLOCKS[kind].items():
        scales = random.uniform(0.5, 1.5, (len(blocks), 1)) * scale * weight.flat[:4096].std()
        blocks[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*weight.shape[:-1], -1)


def dequantise(blocks, kind):
    return torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


def kind_of(name, file_type):
    """A matrix's type. As in llama.cpp, Q4_K_M has 6 bits for the head and for some layers' values and MLP outputs."""
    if "ffn_gate_inp" in name:
        return "F32"
    if file_type == "Q4_K_M":
        return "Q6_K" if re.match(r"output\.|blk\.\d*[02468]\.(attn_v|ffn_down)", name) else "Q4_K"
    return file_type


def start_file(path, config, **metadata):
    """Returns a writer that has the metadata of a transformers config, and a byte-level tokenizer."""
    family = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer, rope = gguf.GGUFWriter(path, family), config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 0))
    if family == "gemma3":
        writer.add_sliding_window(config.sliding_window)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    vocabulary = models.byte_tokenizer().get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(metadata.get("pre", "gpt-2"))
    writer.add_token_list([*tokens, "ab"][: config.vocab_size])
    writer.add_token_types(([3] * len(models.SPECIAL) + [1] * 257)[: config.vocab_size])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_add_bos_token(metadata.get("add_bos", False))
    writer.add_eos_token_id(models.EOS_IDS[0])
    writer.add_eot_token_id(models.EOS_IDS[1])
    writer.add_chat_template(models.TEMPLATE)
    return writer


def finish_file(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(model, path, file_type, extra_tensors=(), **metadata):
    """Writes a transformers model, whose weights it changes to the quantised values. Returns the path."""
    config = model.config
    writer = start_file(path, config, **metadata)
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    for key, tensor in _tensors(model):
        name = names.get_name(key, (".weight", ".bias"))
        rows = torch.arange(len(tensor))
        if writer.arch == "llama" and ("attn_q." in name or "attn_k." in name):
            rows = rows.view(-1, 2, config.hidden_size // config.num_attention_heads // 2).mT.flatten()
        if tensor.ndim == 1:
            writer.add_tensor(name, (tensor[rows] + (writer.arch == "gemma3")).numpy())
            continue
        kind = kind_of(name, file_type)
        blocks = quantise(tensor[rows].numpy(), kind)
        tensor[rows] = dequantise(blocks, kind)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    for name, tensor in dict(extra_tensors).items():
        writer.add_tensor(name, tensor.numpy())
    finish_file(writer)
    return str(path)


def _tensors(model):
    """The model's tensors, under names that the package knows. A tied output head is left out."""
    for key, tensor in model.named_parameters():
        if key.endswith("gate_up_proj"):
            halves = zip(("gate_proj.weight", "up_proj.weight"), tensor.chunk(2, 1), strict=True)
            yield from ((key.replace("gate_up_proj", name), half) for name, half in halves)
        else:
            yield f"{key}.weight" if key.endswith("down_proj") else key, tensor
