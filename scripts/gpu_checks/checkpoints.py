"""Writes checkpoints with random weights, whose drafts are accepted at a chosen rate.

Each model's logits are nearly equal for the first n tokens and far lower for the rest, so at temperature 1 it samples
uniformly among those n. The drafter and the target sample with the same noise. If the drafter has D tokens and the
target the first a * D of them, they agree when the noisiest of the D is among those: with probability a, at every
position. No pass does less work for this.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gpu_checks.options import Options, Shape
from minedraft.errors import MineDraftError

TEMPERATURE = 1.0
_LOGIT_STD = 0.01


def target(options: Options) -> str:
    sizes = options.sizes
    write = partial(_write_model, sizes.target, max(1, round(options.acceptance * sizes.draft_vocab)), options.device)
    return options.model or _cached(options, f"target-{options.acceptance:g}", write)


def draft_model(options: Options) -> str:
    write = partial(_write_model, options.sizes.drafter, options.sizes.draft_vocab, options.device)
    return _real(options.draft_model, "--draft-model") if options.model else _cached(options, "draft-model", write)


def head(options: Options) -> str:
    write = partial(_write_eagle3, options.sizes.target, options.sizes.draft_vocab, options.device)
    return _real(options.head, "--head") if options.model else _cached(options, "eagle3", write)


def _real(checkpoint: str | None, flag: str) -> str:
    if checkpoint is None:
        raise MineDraftError(f"With --model, this measurement needs {flag} too.")
    return checkpoint


def _cached(options: Options, name: str, write: Callable[[Path], None]) -> str:
    folder = Path(options.models_folder, f"tiny-{name}" if options.rehearsal else name)
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        torch.manual_seed(0)
        write(unfinished)
        unfinished.rename(folder)
        torch.cuda.empty_cache()
    return str(folder)


def config_values(shape: Shape) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    values = dict(zip((*names, "head_dim", "vocab_size"), shape, strict=True))
    return values | {"max_position_embeddings": 40_960, "tie_word_embeddings": False, "dtype": "bfloat16"}


@torch.no_grad()
def _write_model(shape: Shape, num_likely: int, device: str, folder: Path) -> None:
    """Writes a Qwen3 that samples uniformly among its first `num_likely` tokens."""
    config = transformers.Qwen3Config(**config_values(shape), eos_token_id=shape.vocab - 1)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # No layer writes feature 0 of the residual stream. It stays positive, and so acts as the output head's bias.
    model.model.embed_tokens.weight.normal_()[:, 0] = 8
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    model.lm_head.weight.normal_(std=_LOGIT_STD * shape.hidden**-0.5)[num_likely:, 0] = -1000
    model.save_pretrained(folder, max_shard_size="4GB")
    _write_tokenizer(shape.vocab, folder)


def _write_eagle3(shape: Shape, draft_vocab: int, device: str, folder: Path) -> None:
    """Writes an EAGLE-3 head in its authors' format. Its reduced vocabulary is the target's first tokens."""

    def random(outputs: int, inputs: int, scale: float = 1.0) -> torch.Tensor:
        return torch.randn(outputs, inputs, device=device).mul(scale * inputs**-0.5).bfloat16().cpu()

    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    norms = ("midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm", "norm")
    weights = {name: torch.ones(hidden, dtype=torch.bfloat16) for name in norms} | {
        "fc": random(hidden, 3 * hidden),
        "midlayer.self_attn.q_proj": random(queries, 2 * hidden),
        "midlayer.self_attn.k_proj": random(keys, 2 * hidden),
        "midlayer.self_attn.v_proj": random(keys, 2 * hidden),
        "midlayer.self_attn.o_proj": random(hidden, queries),
        "midlayer.mlp.gate_proj": random(shape.intermediate, hidden),
        "midlayer.mlp.up_proj": random(shape.intermediate, hidden),
        "midlayer.mlp.down_proj": random(hidden, shape.intermediate),
        "lm_head": random(draft_vocab, hidden, _LOGIT_STD),
    }
    tensors = {f"{name}.weight": tensor for name, tensor in weights.items()}
    tensors |= {"d2t": torch.zeros(draft_vocab, dtype=torch.long), "t2d": torch.arange(shape.vocab) < draft_vocab}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    values = config_values(shape._replace(layers=1)) | {"draft_vocab_size": draft_vocab}
    transformers.LlamaConfig(**values).save_pretrained(folder)


def _write_tokenizer(vocab_size: int, folder: Path) -> None:
    """Text is encoded as one token a byte. The tokens that the models sample decode to made-up words."""
    last = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    words = (f"Ġw{index}" for index in range(vocab_size - len(last)))  # Ġ is a space
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate((*words, *last))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=last[-1]).save_pretrained(folder)
