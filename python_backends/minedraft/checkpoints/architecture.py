"""Reads a model's sizes and KV cache layout from its config, and refuses models that cannot be served exactly."""

import inspect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from minedraft.checkpoints.experts import routing_problem
from minedraft.checkpoints.files import check_eos_ids, read_json, reason_of
from minedraft.checkpoints.multimodal import text_model_config
from minedraft.checkpoints.quantisation import attach_declaration, declaration_of, quantisation_problem, scheme_of
from minedraft.checkpoints.recurrent import HYBRID_FAMILIES, RecurrentSpec
from minedraft.errors import StartupError

# Config keys that turn on something that paged causal attention does not compute.
_UNSUPPORTED_KEYS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "add_cross_attention": "it has cross-attention",
    "use_bidirectional_attention": "its attention is bidirectional",
    "alibi": "it uses ALiBi position biases",
    "index_topk": "it uses sparse attention",
    "attention_chunk_size": "it uses chunked attention",
    **dict.fromkeys(
        ("state_size", "mamba_d_state", "ssm_state_size", "linear_conv_kernel_dim", "conv_L_cache", "lru_width"),
        "it has recurrent layers of another kind than Qwen3.5's",
    ),
}
# For the families that are served with one of those keys: the key, and the type of the layers that it concerns.
_OWN_LAYERS = {
    **dict.fromkeys(HYBRID_FAMILIES, ("linear_conv_kernel_dim", "linear_attention")),
    "llama4_text": ("attention_chunk_size", "chunked_attention"),
}
# Other families add to latent attention in ways that the check at start-up, on a few tokens, could miss.
LATENT_FAMILIES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
_POSITIVE_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("max_position_embeddings", "rope_theta", "factor", "kv_lora_rank", "qk_rope_head_dim"),
    *("attention_chunk_size", "floor_scale"),
)
_NOT_NEGATIVE_KEYS = ("intermediate_size", "sliding_window", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")


class KVCacheSpec(NamedTuple):
    """The shape of one layer's KV cache."""

    kv_heads: int
    head_dim: int
    window: int = 0  # the sliding window; 0 for full attention
    source: int | None = None  # the earlier layer whose KV it reads, if it has none of its own
    # With latent attention, the one KV head's value is the first `latent_dim` elements of its key, and is not stored.
    latent_dim: int = 0
    recurrent: RecurrentSpec | None = None  # set if the layer keeps a state instead of KV; its kv_heads is then 0
    chunked: bool = False  # a token attends only within its own chunk of `window` positions

    @property
    def width(self) -> int:
        """The number of elements that the layer stores for each token."""
        return 0 if self.source is not None else (1 if self.latent_dim else 2) * self.kv_heads * self.head_dim

    def on_rank(self, world_size: int) -> "KVCacheSpec":
        """One rank's part under tensor parallelism. With more ranks than KV heads, each head is replicated."""
        kv_heads = self.kv_heads and max(1, self.kv_heads // world_size)
        return self._replace(kv_heads=kv_heads, recurrent=self.recurrent and self.recurrent.on_rank(world_size))


@dataclass(frozen=True)
class Architecture:
    """What the runtime needs to know about a model before it loads the weights."""

    config: Any  # transformers' config
    vocab_size: int
    hidden_size: int
    context: int  # the maximum sequence length
    layers: tuple[KVCacheSpec, ...]
    dtype: str
    exact_up_to: tuple[int, str] | None = None  # the longest sequence that can be served exactly, and why

    @property
    def quantisation(self) -> str | None:
        given = declaration_of(self.config)
        if not given:
            return None
        if scheme := scheme_of(self.config):
            return scheme.name
        return str((given if isinstance(given, dict) else given.to_dict()).get("quant_method", "an unknown method"))


def refusal(name: str, reason: str) -> StartupError:
    """The error for a model whose output would not be exact."""
    return StartupError(f"Cannot serve '{name}' exactly: {reason}.")


def read_architecture(name: str, folder: Path, overrides: dict[str, Any]) -> Architecture:
    """Reads config.json. Raises StartupError if it has a bad value, or describes a model that cannot be served."""
    values = read_json(folder / "config.json") | overrides
    try:
        if values.get("model_type") == "kimi_k2":  # DeepSeek-V3's architecture, under a name that transformers lacks
            config = AutoConfig.for_model(**values | {"model_type": "deepseek_v3"})
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **overrides)
        attach_declaration(folder, config)
        config = text_model_config(config)
        architecture = _describe(name, config)
    except StartupError:
        raise
    except Exception as error:  # transformers raises many types of error for a bad config
        source = "config.json with --hf-overrides" if overrides else "config.json"
        raise refusal(name, f"transformers cannot read its {source} ({reason_of(error)})") from error
    if problem := quantisation_problem(folder, values, declaration_of(config)):
        raise refusal(name, problem)
    check_eos_ids(folder, architecture.vocab_size)
    return architecture


def bad_number(config: Any) -> str | None:
    """Describes the first size or constant of a transformers config that no model can have, if there is one."""
    values = config.to_dict() | {key: getattr(config, key) for key in config.attribute_map if hasattr(config, key)}
    for part in (values, *_rope_parts(config)):
        for key in (*_POSITIVE_KEYS, *_NOT_NEGATIVE_KEYS):
            if (value := part.get(key)) is None or isinstance(value, list):  # a list has a value for each layer
                continue
            if type(value) not in (int, float) or not 0 <= value < math.inf or (key in _POSITIVE_KEYS and not value):
                return f"{key} cannot be {value!r}"
    heads, kv_heads = values.get("num_attention_heads"), values.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        return f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})"
    return routing_problem(config)


def _describe(name: str, config: Any) -> Architecture:
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise refusal(name, f"'{config.model_type}', the model_type in its config.json, is not a causal language model")
    text = config.get_text_config()
    for key, reason in _UNSUPPORTED_KEYS.items():
        if key in _OWN_LAYERS.get(text.model_type, ()):
            continue
        if getattr(text, key, None) not in (None, False, 0, "vision"):  # Gemma 4 is bidirectional only in images
            raise refusal(name, f"{reason} ({key} in its config.json)")
    if problem := bad_number(text):
        raise refusal(name, f"in its config.json, {problem}")
    for key in ("num_attention_heads", "max_position_embeddings"):
        if not getattr(text, key, None):
            raise refusal(name, f"its config.json has no {key}")
    # A quantised checkpoint may name no dtype, as gpt-oss does. Its other tensors are then in bfloat16.
    dtype = str(config.dtype or ("bfloat16" if scheme_of(config) else "float32")).removeprefix("torch.")
    return Architecture(
        config=config,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        context=text.max_position_embeddings,
        layers=kv_cache_specs(name, text),
        dtype=dtype if dtype in ("bfloat16", "float16") else "float32",
        exact_up_to=_exact_up_to(text),
    )


def kv_cache_specs(name: str, config: Any) -> tuple[KVCacheSpec, ...]:
    """Returns each layer's spec. Layers that share KV read the last earlier layer with the same window."""
    layer_types = _layer_types(name, config)
    sizes = {"sliding_attention": _declared_value(config, "sliding_window")}
    sizes["chunked_attention"] = _declared_value(config, "attention_chunk_size")
    windows = [sizes.get(kind) or 0 for kind in layer_types]
    if latent_dim := getattr(config, "kv_lora_rank", None):
        if config.model_type not in LATENT_FAMILIES:
            raise refusal(name, f"it uses latent attention, which is served only for {', '.join(LATENT_FAMILIES)}")
        return (KVCacheSpec(1, latent_dim + config.qk_rope_head_dim, latent_dim=latent_dim),) * len(windows)
    layers_with_kv = len(windows) - (getattr(config, "num_kv_shared_layers", 0) or 0)
    last_with_kv = {window: index for index, window in enumerate(windows[:layers_with_kv])}
    specs = []
    for index, (kind, window) in enumerate(zip(layer_types, windows, strict=True)):
        if kind == "linear_attention":
            specs.append(KVCacheSpec(0, 0, recurrent=_recurrent_spec(name, config)))
            continue
        layer_config = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        heads = layer_config.num_attention_heads
        kv_heads = _declared_value(layer_config, "num_key_value_heads") or (
            1 if _declared_value(layer_config, "multi_query") else heads
        )
        head_dim = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // heads
        source = last_with_kv.get(window) if index >= layers_with_kv else None
        specs.append(KVCacheSpec(kv_heads, head_dim, window, source, chunked=kind == "chunked_attention"))
    return tuple(specs)


def _recurrent_spec(name: str, config: Any) -> RecurrentSpec:
    if "full_attention" not in config.layer_types[: config.num_hidden_layers]:
        raise refusal(name, "its config.json has no layer with attention")
    try:
        return RecurrentSpec.of(config)
    except ValueError as error:
        raise refusal(name, f"in its config.json, {error}") from None


def _declared_value(config: Any, key: str) -> Any:
    """Returns the config's value, or None if the family does not declare the key: its model code ignores those."""
    known = key in inspect.signature(type(config).__init__).parameters or key in config.attribute_map
    return getattr(config, key) if known else None


def _layer_types(name: str, config: Any) -> list[str]:
    """Each layer's type. Without a list of them, the sliding window, if there is one, applies to every layer."""
    layer_types: list[str] = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    _, other_type = _OWN_LAYERS.get(config.model_type, (None, "sliding_attention"))
    if unknown := set(layer_types) - {"full_attention", other_type}:
        raise refusal(name, f"its config.json has layers of type '{min(unknown)}'")
    return layer_types[: config.num_hidden_layers]


def _rope_parts(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters, and those of each layer type if they differ."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _exact_up_to(config: Any) -> tuple[int, str] | None:
    """The length beyond which paged decoding would differ from transformers, and the reason; None if there is none."""
    limits = []
    for part in _rope_parts(config):
        length = config.max_position_embeddings
        if part.get("rope_type") == "longrope":
            limits.append((part.get("original_max_position_embeddings", length), "its dynamic RoPE changes"))
        elif "dynamic" in part.get("rope_type", ""):
            limits.append((length, "its dynamic RoPE changes"))
    if (window := getattr(config, "sliding_window", None)) and not _declared_value(config, "sliding_window"):
        # transformers' `generate` applies this window and its forward pass does not.
        limits.append((window, "its config has a sliding window that its family lacks, so its output is undefined"))
    return min(limits, default=None)
