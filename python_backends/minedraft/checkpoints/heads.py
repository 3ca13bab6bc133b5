"""Drafting heads in their published formats: which method a config stands for, and what it takes from the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from transformers import AutoConfig

from minedraft.checkpoints.architecture import Architecture, KvShape
from minedraft.errors import StartupError
from minedraft.protocol import MOST_DRAFTS, Needs

Config = Mapping[str, Any]

NATIVE_MTP_FAMILIES = ("glm4_moe", "ernie4_5_moe")
_LAYER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    *("rms_norm_eps", "attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "rope_parameters"),
    "max_position_embeddings",
)


class UnsupportedHeadError(Exception):
    """The text completes "It cannot draft for the target: ..."."""


@dataclass(frozen=True)
class Block:
    """DFlash's and DSpark's settings."""

    size: int
    mask_token: int
    first_slot: (
        int  # the one that predicts the first draft: 1 where slots fill in, 0 where each predicts the next token
    )
    causal: tuple[bool, ...]  # for each layer, within the block
    window_from_anchor: bool = False  # otherwise from each slot
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    markov_rank: int = 0
    markov_type: str = "vanilla"
    confidence: bool = False
    confidence_with_markov: bool = False


@dataclass(frozen=True)
class Head:
    method: str
    network: Literal["eagle", "eagle3", "mtp", "native_mtp", "gemma4", "block"]
    architecture: Architecture  # of its own layers, with the target's vocabulary and context
    needs: Needs
    target_hidden_size: int
    draft_vocab_size: int
    options: frozenset[str] = frozenset()  # those of EAGLE-3's switches that are on
    block: Block | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # the start of a tensor's name, and ours for it

    @property
    def most_drafts(self) -> int:
        return min(MOST_DRAFTS, self.block.size - self.block.first_slot) if self.block else MOST_DRAFTS


def recognise(config: Config) -> str | None:
    """The method, if the config alone tells. EAGLE's own format looks like a model of one layer."""
    classes = " ".join(config.get("architectures") or ()).lower()
    if kind := config.get("speculators_model_type"):
        return str(kind)
    if str(config.get("model_type")).startswith("gemma4") and "assistant" in config["model_type"]:
        return "mtp"
    for word in ("dflash2", "peagle", "medusa", "mlpspeculator", "eagle3"):
        if word in classes:
            return word
    if "dspark" in classes:
        return "dspark" if config.get("markov_rank") else "dflash"
    if "dflash" in classes or "dflash_config" in config or config.get("model_type") == "muse_glimmer_assistant":
        return "dflash"
    return "eagle3" if "draft_vocab_size" in config else "medusa" if "medusa_num_heads" in config else None


def read_head(name: str, method: str, config: Config, target_name: str, target: Architecture) -> Head:
    try:
        head = _read(method, config, target)
        depth = len(target.layers)
        if bad := [tap for tap in head.needs.taps if not 0 <= tap <= depth]:
            raise UnsupportedHeadError(f"it reads the stream after layer {bad[0]}, and the target has {depth} layers")
        _same("hidden size", head.target_hidden_size, target.hidden_size)
        _same("vocabulary", head.architecture.vocab_size, target.vocab_size)
        _same("layer count", config.get("num_target_layers", depth), depth)
    except KeyError as error:
        raise head_refusal(name, target_name, f"its config has no {error.args[0]}") from None
    except UnsupportedHeadError as error:
        raise head_refusal(name, target_name, str(error)) from None
    except Exception as error:  # a value of the wrong type, found by us or by transformers
        raise head_refusal(
            name, target_name, f"its config cannot be read ({str(error).strip().splitlines()[0]})"
        ) from error
    return head


def head_refusal(name: str, target_name: str, reason: str) -> StartupError:
    return StartupError(f"'{name}' cannot draft for '{target_name}': {reason}.")


def _same(what: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise UnsupportedHeadError(f"it was made for another target, whose {what} is {theirs} and not {ours}")


def _read(method: str, config: Config, target: Architecture) -> Head:
    speculators = "speculators_model_type" in config
    if method == "eagle" and not speculators:
        return _head("eagle", config, target, Needs(final="all"))
    if method == "eagle3":
        return _eagle3(config, target)
    if method == "mtp" and speculators:
        layers = {**config["transformer_layer_config"], "num_hidden_layers": 1, "layer_types": None}
        return _head("mtp", layers, target, Needs(final="all"))
    if method == "mtp":
        return _gemma4(config, target) if recognise(config) else _native_mtp(config, target)
    if method in ("dflash", "dspark"):
        return _block(method, config, target)
    raise UnsupportedHeadError(
        f"it is a '{method}' head{' in the speculators format' * speculators}, which is not supported"
    )


def _head(network: Any, layers: Config, target: Architecture, needs: Needs, family: str = "") -> Head:
    """One with Llama-shaped layers, which `layers` describes."""
    family = family or layers.get("model_type", "llama")
    rope = layers.get("rope_parameters") or layers.get("rope_scaling") or {}
    for unsupported, what in (
        (family not in _LAYER_FAMILIES, f"of the family '{family}'"),
        (layers.get("kv_lora_rank"), "with latent attention"),
        (layers.get("hidden_act", "silu") != "silu", f"with the activation '{layers.get('hidden_act')}'"),
        ((rope.get("partial_rotary_factor") or layers.get("partial_rotary_factor") or 1) != 1, "with partial RoPE"),
        (any(isinstance(value, dict) for value in rope.values()), "with a RoPE for each type of layer"),
        (layers.get("quantization_config"), "that are quantised"),
    ):
        if unsupported:
            raise UnsupportedHeadError(f"heads with layers {what} are not supported")
    heads, count = layers["num_attention_heads"], layers["num_hidden_layers"]
    values = {"num_key_value_heads": heads, "head_dim": layers["hidden_size"] // heads}
    values |= {key: layers[key] for key in _LAYER_KEYS if layers.get(key) is not None}
    config = AutoConfig.for_model(family, num_hidden_layers=count, **values)
    kinds = layers.get("layer_types") or ["full_attention"] * count
    windows = [(layers.get("sliding_window") or 0) * (kind == "sliding_attention") for kind in kinds[:count]]
    shapes = tuple(KvShape(values["num_key_value_heads"], values["head_dim"], window) for window in windows)
    # Heads often name a short context, that of their training, and work beyond it.
    own = replace(target, config=config, vocab_size=layers["vocab_size"], hidden_size=config.hidden_size, layers=shapes)
    return Head(network, network, own, needs, config.hidden_size, own.vocab_size)


def _eagle3(config: Config, target: Architecture) -> Head:
    depth, key = len(target.layers), "eagle_aux_hidden_state_layer_ids"
    taps = config.get(key) or (config.get("eagle_config") or {}).get(key)
    taps = taps or [layer + 1 for layer in config.get("target_layer_ids") or ()] or (2, depth // 2, depth - 3)
    head = _head("eagle3", config.get("transformer_layer_config", config), target, Needs(taps=tuple(taps)))
    given = {"norm_before_residual": "speculators_model_type" in config, **config}
    switches = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    return replace(
        head,
        target_hidden_size=config.get("target_hidden_size") or head.target_hidden_size,
        draft_vocab_size=config.get("draft_vocab_size") or head.draft_vocab_size,
        options=frozenset(switch for switch in switches if given.get(switch)),
        renames={"midlayer.": "layers.0."},
    )


def _block(method: str, config: Config, target: Architecture) -> Head:
    speculators, muse = "speculators_model_type" in config, config.get("model_type") == "muse_glimmer_assistant"
    deepspec = not speculators and "markov_rank" in config
    given = {key: value for key, value in {**config, **config.get("dflash_config", {})}.items() if value is not None}
    layers = config.get("transformer_layer_config", config)
    if muse:  # its window includes both ends, and it names no vocabulary
        layers = {**layers, "sliding_window": layers["sliding_window"] + 1, "vocab_size": target.vocab_size}
    taps = given["aux_hidden_state_layer_ids"] if speculators else [layer + 1 for layer in given["target_layer_ids"]]
    # These two read transformers' hidden states, the last of which is normalised.
    normalised = not (speculators or deepspec) and taps[-1] == len(target.layers)
    needs = Needs(taps=tuple(taps[:-1]), final="all") if normalised else Needs(taps=tuple(taps))
    head = _head("block", layers, target, needs, family="qwen3")

    forced = given.get(
        "is_causal", given.get("causal", False if muse or given.get("sliding_window_non_causal") else None)
    )
    markov_rank = given.get("markov_rank", 0)
    block = Block(
        size=given["block_size"],
        mask_token=given["mask_token_id"],
        first_slot=int(not given.get("sample_from_anchor", deepspec or _drafts_a_whole_block(config))),
        causal=tuple(bool(layer.window if forced is None else forced) for layer in head.architecture.layers),
        window_from_anchor=speculators,
        embedding_scale=given.get("input_embedding_scale", 1.0),
        logit_scale=given.get("output_multiplier", 1.0),
        logit_cap=given.get("final_logit_softcapping", 0.0),
        markov_rank=markov_rank,
        markov_type=given.get("markov_head_type", "vanilla"),
        confidence=bool(given.get("enable_confidence_head")),
        confidence_with_markov=bool(markov_rank and given.get("confidence_head_with_markov", True)),
    )
    if block.markov_type not in ("vanilla", "gated", "rnn"):
        raise UnsupportedHeadError(f"a Markov head of type '{block.markov_type}' is not supported")
    if not 0 <= block.mask_token < head.architecture.vocab_size or block.size <= block.first_slot:
        raise UnsupportedHeadError("its mask_token_id or block_size is out of range")
    return replace(
        head,
        method=method,
        block=block,
        draft_vocab_size=config.get("draft_vocab_size") or head.draft_vocab_size,
        renames={"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."},
    )


def _drafts_a_whole_block(config: Config) -> bool:
    """For a speculators config that does not state its convention."""
    methods = config.get("speculators_config", {}).get("proposal_methods") or [{}]
    return bool(methods[0].get("speculative_tokens") == config.get("block_size", -1))


def _native_mtp(config: Config, target: Architecture) -> Head:
    family = config.get("model_type")
    if family not in NATIVE_MTP_FAMILIES:
        raise UnsupportedHeadError(
            f"native MTP is supported for GLM-4.5 and ERNIE 4.5, and it is of the family '{family}'"
        )
    _same("family", family, target.config.model_type)
    if not (config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")):
        raise UnsupportedHeadError("its config declares no MTP layer (num_nextn_predict_layers)")
    own = replace(target, vocab_size=config["vocab_size"], layers=target.layers[-1:])
    return Head("mtp", "native_mtp", own, Needs(final="all"), config["hidden_size"], own.vocab_size)


def _gemma4(config: Config, target: Architecture) -> Head:
    if config["model_type"] != "gemma4_assistant":
        raise UnsupportedHeadError(f"'{config['model_type']}' is not supported")
    _same("family", "gemma4_text", target.config.get_text_config().model_type)
    assistant = AutoConfig.for_model(**config)
    text = assistant.get_text_config()
    # The last sliding layer and the last full one, of those that compute their own KV.
    sources = {bool(layer.window): index for index, layer in enumerate(target.layers) if layer.source is None}
    mirrored = sources[True], sources[False]
    for index, kind in enumerate(text.layer_types):
        theirs, ours = text.per_layer_config[index], target.layers[sources[kind == "sliding_attention"]]
        _same("KV shape", (theirs.num_key_value_heads, theirs.head_dim), ours[:2])
    sliding, full = (target.layers[index] for index in mirrored)
    # transformers' window includes both ends here.
    layers = sliding._replace(window=text.sliding_window + 1), full
    own = replace(target, config=assistant, vocab_size=text.vocab_size, hidden_size=text.hidden_size, layers=layers)
    needs = Needs(kv_layers=mirrored, final="last")
    return Head("mtp", "gemma4", own, needs, assistant.backbone_hidden_size, text.vocab_size)
