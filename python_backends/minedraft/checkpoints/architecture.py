"""What a model's config says about its attention, and whether we can serve it exactly."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from minedraft.errors import StartupError

# Config keys that, when set, mean something that paged causal attention does not compute.
_REFUSED_KEYS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "add_cross_attention": "it has cross-attention",
    "use_bidirectional_attention": "its attention is bidirectional",
    "alibi": "it uses ALiBi position biases",
    "kv_lora_rank": "it uses latent attention",
    "attention_chunk_size": "it uses chunked attention",
    **dict.fromkeys(
        ("state_size", "mamba_d_state", "ssm_state_size", "linear_conv_kernel_dim", "conv_L_cache", "lru_width"),
        "it has recurrent layers, whose state cannot be rolled back after a rejected draft",
    ),
}


class KvShape(NamedTuple):
    """Of one layer."""

    kv_heads: int
    head_dim: int
    window: int = 0  # 0 sees everything
    source: int | None = None  # the earlier layer whose KV it reads, if it has none of its own

    @property
    def width(self) -> int:
        """Values stored for each token."""
        return 0 if self.source is not None else 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Architecture:
    config: Any  # transformers' own
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[KvShape, ...]
    dtype: str
    exact_up_to: tuple[int, str] | None = None  # a length past which we cannot be exact, and why

    @property
    def quantisation(self) -> str | None:
        given = getattr(self.config, "quantization_config", None)
        if not given:
            return None
        return str((given if isinstance(given, dict) else given.to_dict()).get("quant_method", "an unknown method"))


def refusal(name: str, reason: str) -> StartupError:
    return StartupError(f"Cannot serve '{name}' exactly: {reason}.")


def read_architecture(name: str, folder: Path, overrides: dict[str, Any]) -> Architecture:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **overrides)
    except Exception as error:  # transformers has many kinds of error for a config it dislikes
        raise refusal(name, f"transformers cannot read its config ({str(error).strip().splitlines()[0]})") from error
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise refusal(name, f"'{config.model_type}' is not a causal language model")
    text = config.get_text_config()
    for key, reason in _REFUSED_KEYS.items():
        if getattr(text, key, None) not in (None, False, 0, "vision"):  # Gemma 4 looks both ways only within images
            raise refusal(name, reason)
    for key in ("num_attention_heads", "max_position_embeddings"):
        if not getattr(text, key, None):
            raise refusal(name, f"its config has no {key}")
    dtype = str(config.dtype or "float32").removeprefix("torch.")
    return Architecture(
        config=config,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        context=text.max_position_embeddings,
        layers=kv_shapes(name, text),
        dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
        exact_up_to=_exact_up_to(text),
    )


def kv_shapes(name: str, config: Any) -> tuple[KvShape, ...]:
    windows = _windows(name, config)
    owners = len(windows) - (getattr(config, "num_kv_shared_layers", 0) or 0)
    last_owner = {window: index for index, window in enumerate(windows[:owners])}
    shapes = []
    for index, window in enumerate(windows):
        own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        heads = own.num_attention_heads
        kv_heads = _declared(own, "num_key_value_heads") or (1 if _declared(own, "multi_query") else heads)
        head_dim = getattr(own, "head_dim", None) or own.hidden_size // heads
        shapes.append(KvShape(kv_heads, head_dim, window, last_owner.get(window) if index >= owners else None))
    return tuple(shapes)


def _declared(config: Any, key: str) -> Any:
    """None for a key that the family does not have, which its model code ignores."""
    known = key in inspect.signature(type(config).__init__).parameters or key in config.attribute_map
    return getattr(config, key) if known else None


def _windows(name: str, config: Any) -> tuple[int, ...]:
    window = _declared(config, "sliding_window") or 0
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return (window,) * int(config.num_hidden_layers)
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise refusal(name, f"it has layers of type '{min(unknown)}'")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds[: config.num_hidden_layers])


def _exact_up_to(config: Any) -> tuple[int, str] | None:
    rope = getattr(config, "rope_parameters", None) or {}
    limits = []
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        length = config.max_position_embeddings
        if part.get("rope_type") == "longrope":
            limits.append((part.get("original_max_position_embeddings", length), "its dynamic RoPE changes"))
        elif "dynamic" in part.get("rope_type", ""):
            limits.append((length, "its dynamic RoPE changes"))
    if (window := getattr(config, "sliding_window", None)) and not _declared(config, "sliding_window"):
        # transformers' generate would honour it and its forward pass would not.
        limits.append((window, "its config has a sliding window that its family lacks, so its output is undefined"))
    return min(limits, default=None)
