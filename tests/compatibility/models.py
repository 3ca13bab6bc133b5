"""Tiny models whose weights are the same bits on every machine.

The files in tests/stored were recorded with these models, so nothing here may change.
"""

import itertools
import string
import zlib

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = 2
# The paths that stored heads and exports name. Tests put real ones in their place.
TARGET_FOLDER, HEAD_FOLDER = "/models/target", "/models/head"

_SPECIAL = ["<|pad|>", "<|start|>", "<|end|>", "<|turn|>"]
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_PAIRS = ["".join(pair) for pair in itertools.product(string.ascii_letters + "0123", repeat=2)]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Widths are multiples of 64, or torch would compute the end of a batch with scalar code that rounds differently.
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "tie_word_embeddings": False,
}
_CONFIGS = {
    # 3,396 tokens, so that top-p can need thousands of candidates. It runs on the fused forward.
    "llama": {"model_type": "llama", "vocab_size": len(_SPECIAL + _BYTES + _PAIRS)},
    # It runs on the generic forward. The window is shorter than the prompts.
    "gemma3": {
        "model_type": "gemma3_text",
        "vocab_size": 512,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 6,
        "query_pre_attn_scalar": 16,
    },
    # Narrow, so that its draft heads are small enough to store.
    "head_target": {
        "model_type": "llama",
        "vocab_size": len(_SPECIAL + _BYTES),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}


def save_model(name, folder, noise=0.0):
    """Writes a checkpoint and returns its path. A little `noise` in the weights makes a draft model for it."""
    config = transformers.AutoConfig.for_model(**_SIZES | _CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for key, parameter in model.named_parameters():
        values = _uniform(key, parameter.shape) + noise * _uniform(f"noise {key}", parameter.shape)
        if parameter.ndim == 1:  # Gemma's norms add 1 to their weights
            values = values / 4 + (name != "gemma3")
        else:  # the logits have a standard deviation above 2, so that the sampling noise cannot hide a wrong one
            values *= {"lm_head.weight": 0.75, "model.embed_tokens.weight": 1.0}.get(key, 0.25)
        parameter.copy_(torch.from_numpy(values))
    model.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    return str(folder)


def _uniform(key, shape):
    """Values in [-1, 1). numpy keeps a bit generator's raw stream the same in every version, unlike a distribution."""
    bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw(tuple(shape))
    return (bits >> np.uint64(40)) / 2**23 - 1


def _tokenizer(size):
    tokens = (_SPECIAL + _BYTES + _PAIRS)[:size]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=_TEMPLATE)
