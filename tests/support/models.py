"""Tiny random models with a real tokenizer, and the names of the real ones."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>", "<|turn|>"]
VOCAB_SIZE = len(SPECIAL) + 256
EOS_IDS = [2, 3]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ speaker | default('assistant') }}\n{% endif %}"
)

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
# Two layers read another's KV, and the full layers have heads of their own shape.
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "pad_token_id": 0,
}
GLM = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "head_dim": 16,
    "attention_bias": True,
}
ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}


def byte_tokenizer():
    """A tokenizer with one token for each byte, so random tokens are mostly invalid UTF-8."""
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE)


def tiny_config(family="llama", **changes):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4} if family == "gpt2" else _SIZES
    ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(family, **{**sizes, **ids, "tie_word_embeddings": False, **changes})


def tiny_model(config, seed=0, auto_class=transformers.AutoModelForCausalLM):
    """A random model, norms and biases included. Its logits have a std of 3, so a wrong KV cache changes its tokens."""
    torch.manual_seed(seed)
    model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.15)
    tokens = torch.arange(4, min(40, config.get_text_config().vocab_size))
    model.get_output_embeddings().weight *= 3 / model(tokens[None]).logits.std()
    model.generation_config.eos_token_id = EOS_IDS
    return model


def blurred(model, amount=0.012):
    """A copy of `model` with noisy weights: a drafter that is right a little more than half of the time."""
    torch.manual_seed(1)
    drafter = copy.deepcopy(model)
    for parameter in drafter.parameters():
        parameter += torch.randn_like(parameter) * amount
    return drafter


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
