"""Reads the configs of draft heads in their published formats, and checks that a head matches its target."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from minedraft.checkpoints.architecture import Architecture, KVCacheSpec, bad_number
from minedraft.checkpoints.files import reason_of
from minedraft.checkpoints.heads import BlockDraftConfig, Head, UnsupportedHeadError, head_refusal
from minedraft.checkpoints.recurrent import HYBRID_FAMILIES
from minedraft.protocol import HiddenStateSpec

Config = Mapping[str, Any]

NATIVE_MTP_FAMILIES = ("glm4_moe", "ernie4_5_moe", "deepseek_v3", "glm4_moe_lite", *HYBRID_FAMILIES)
_MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_LAYER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    *("rms_norm_eps", "attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "rope_parameters"),
    "max_position_embeddings",
)
# DFlash2's sizes, with the defaults of the speculators format. z-lab's has none.
_DFLASH2_SIZES = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


def detect_method(config: Config) -> str | None:
    """Returns the drafting method, or None if the config does not show it. EAGLE's looks like a plain model's."""
    classes = str(config.get("architectures")).lower()
    if _is_dflash2(config):  # vLLM has no separate method for it
        return "dflash"
    if kind := config.get("speculators_model_type"):
        return str(kind)
    if str(config.get("model_type")).startswith("gemma4") and "assistant" in config["model_type"]:
        return "mtp"
    for word in ("domino", "peagle", "medusa", "mlpspeculator", "eagle3"):
        if word in classes:
            return word
    if _is_dspark(config):
        return "dspark" if _block_values(config).get("markov_rank") else "dflash"
    if "dflash" in classes or "dflash_config" in config or config.get("model_type") == "muse_glimmer_assistant":
        return "dflash"
    return "eagle3" if "draft_vocab_size" in config else "medusa" if "medusa_num_heads" in config else None


def _is_dflash2(config: Config) -> bool:
    return "dflash2" in str(config.get("speculators_model_type") or config.get("architectures")).lower()


def _is_dspark(config: Config) -> bool:
    return "dspark" in f"{config.get('architectures')} {_block_values(config).get('projector_type')}".lower()


def read_head(name: str, method: str, config: Config, target_name: str, target: Architecture) -> Head:
    """Parses a head's config.json. Raises StartupError if the head is unsupported or was made for another target."""
    try:
        head = _read(method, config, target)
        depth = len(target.layers)
        if any(type(layer) is not int for layer in head.hidden_state_spec.aux_layers):
            raise UnsupportedHeadError("its layer ids must be integers")
        if type(head.draft_vocab_size) is not int or not 0 < head.draft_vocab_size <= head.architecture.vocab_size:
            raise UnsupportedHeadError(f"its draft_vocab_size cannot be {head.draft_vocab_size!r}")
        if bad := [layer for layer in head.hidden_state_spec.aux_layers if not 0 <= layer <= depth]:
            raise UnsupportedHeadError(
                f"it reads the hidden states after layer {bad[0]}, and the target has {depth} layers"
            )
        _require_same("hidden size", head.target_hidden_size, target.hidden_size)
        _require_same("vocabulary", head.architecture.vocab_size, target.vocab_size)
        _require_same("layer count", config.get("num_target_layers", depth), depth)
    except KeyError as error:
        reason = f"its config has no {error.args[0]}"
    except UnsupportedHeadError as error:
        reason = str(error)
    except Exception as error:  # a value of the wrong type, found here or by transformers
        reason = f"its config cannot be read ({reason_of(error)})"
    else:
        return head
    raise head_refusal(name, target_name, f"{reason}. See its config.json")


def _require_same(what: str, in_head: object, in_target: object) -> None:
    if in_head != in_target:
        raise UnsupportedHeadError(f"it was made for another target, whose {what} is {in_head} and not {in_target}")


def _read(method: str, config: Config, target: Architecture) -> Head:
    speculators = "speculators_model_type" in config
    if speculators and config.get("quantization_config"):
        raise UnsupportedHeadError("heads with layers that are quantised are not supported")
    if method == "eagle" and not speculators:
        return _llama_head("eagle", config, target, HiddenStateSpec(final="all"))
    if method == "eagle3":
        return _eagle3(config, target)
    if method == "mtp" and speculators:
        layers = {**config["transformer_layer_config"], "num_hidden_layers": 1, "layer_types": None}
        return _llama_head("mtp", layers, target, HiddenStateSpec(final="all"))
    if method == "mtp":
        return _gemma4(config, target) if detect_method(config) else _native_mtp(config, target)
    if method in ("dflash", "dspark"):
        return _dflash2(config, target) if _is_dflash2(config) else _block(method, config, target)
    raise UnsupportedHeadError(
        f"it is a '{method}' head{' in the speculators format' * speculators}, which is not supported"
    )


def _llama_head(
    network: Any, layers: Config, target: Architecture, hidden_state_spec: HiddenStateSpec, family: str = ""
) -> Head:
    """Describes a head with Llama-shaped layers, whose config is `layers`."""
    family = family or layers.get("model_type", "llama")
    rope = layers.get("rope_parameters") or layers.get("rope_scaling") or {}
    for unsupported, what in (
        (family not in _LAYER_FAMILIES, f"of the family '{family}'"),
        (layers.get("kv_lora_rank"), "with latent attention"),
        (layers.get("hidden_act", "silu") != "silu", f"with the activation '{layers.get('hidden_act')}'"),
        ((rope.get("partial_rotary_factor") or layers.get("partial_rotary_factor") or 1) != 1, "with partial RoPE"),
        (any(isinstance(value, dict) for value in rope.values()), "with a RoPE for each type of layer"),
        (rope.get("rope_type", rope.get("type", "default")) not in _ROPE_TYPES, "with this type of RoPE"),
        (layers.get("quantization_config"), "that are quantised"),
    ):
        if unsupported:
            raise UnsupportedHeadError(f"heads with layers {what} are not supported")
    heads, count = layers["num_attention_heads"], layers["num_hidden_layers"]
    values = {"num_key_value_heads": heads, "head_dim": layers["hidden_size"] // heads}
    values |= {key: layers[key] for key in _LAYER_KEYS if layers.get(key) is not None}
    config = AutoConfig.for_model(family, num_hidden_layers=count, **values)
    if problem := bad_number(config):
        raise UnsupportedHeadError(problem)
    kinds = layers.get("layer_types") or ["full_attention"] * count
    if len(kinds) < count or set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedHeadError("its layer_types must be full_attention or sliding_attention for each layer")
    if "sliding_attention" in kinds[:count] and (layers.get("sliding_window") or 0) < 0:
        raise UnsupportedHeadError("its sliding_window is negative")
    windows = [(layers.get("sliding_window") or 0) * (kind == "sliding_attention") for kind in kinds[:count]]
    specs = tuple(KVCacheSpec(values["num_key_value_heads"], values["head_dim"], window) for window in windows)
    # Use the target's context length: a head's config often gives its short training length, and it works beyond that.
    architecture = replace(
        target, config=config, vocab_size=layers["vocab_size"], hidden_size=config.hidden_size, layers=specs
    )
    return Head(network, network, architecture, hidden_state_spec, config.hidden_size, architecture.vocab_size)


def _eagle3(config: Config, target: Architecture) -> Head:
    depth, key, nested = len(target.layers), "eagle_aux_hidden_state_layer_ids", config.get("eagle_config") or {}
    if nested.get("use_aux_hidden_state") is False or (nested.get("parallel_draft_step") or 1) != 1:
        raise UnsupportedHeadError("EAGLE-3 with use_aux_hidden_state off, or with parallel drafts, is not supported")
    # speculators' ids name the layer that takes a hidden state. SpecForge's and ModelOpt's, under eagle_config, and
    # DeepSpec's name the layer that makes it. All of these trainers concatenate the states in the order of the layers.
    after_layers = nested.get(key) or config.get("target_layer_ids") or ()
    aux_layers = sorted(config.get(key) or [layer + 1 for layer in after_layers] or (2, depth // 2, depth - 3))
    head = _llama_head(
        "eagle3", config.get("transformer_layer_config", config), target, HiddenStateSpec(aux_layers=tuple(aux_layers))
    )
    given = {"norm_before_residual": "speculators_model_type" in config, **config}
    switches = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    return replace(
        head,
        target_hidden_size=config.get("target_hidden_size") or head.target_hidden_size,
        draft_vocab_size=config.get("draft_vocab_size") or head.draft_vocab_size,
        options=frozenset(switch for switch in switches if given.get(switch)),
        renames={"midlayer.": "layers.0."},
    )


def _block_values(config: Config) -> dict[str, Any]:
    """The config's values that are not null. z-lab and SpecForge put some under `dflash_config`."""
    nested = config.get("dflash_config")
    values = {**config, **(nested if isinstance(nested, dict) else {})}
    return {key: value for key, value in values.items() if value is not None}


def _block(method: str, config: Config, target: Architecture) -> Head:
    given = _block_values(config)
    speculators, muse = "speculators_model_type" in config, config.get("model_type") == "muse_glimmer_assistant"
    deepspec = not speculators and "markov_rank" in config and "dflash_config" not in config
    specforge_dspark = not speculators and "dflash_config" in config and _is_dspark(config)
    if given.get("projector_type", "dspark") != "dspark" or given.get("shift_label"):
        raise UnsupportedHeadError("a DFlash variant with its own projector_type or shift_label is not supported")
    for key, unsupported in (
        ("is_neox_style", not given.get("is_neox_style", True)),
        ("no_rope_layers", not all(given.get("no_rope_layers", ()))),
        ("attention_value_scale", given.get("attention_value_scale", 1) != 1),
    ):
        if unsupported:
            raise UnsupportedHeadError(f"a DFlash variant with {key} {given[key]} is not supported")
    if specforge_dspark:  # its defaults
        has_confidence = given.get("confidence_head_alpha", 0) > 0
        given = {"enable_confidence_head": has_confidence, "confidence_head_with_markov": False, **given}
    layers = config.get("transformer_layer_config", config)
    if muse:  # its window includes both ends, and its config has no vocab_size
        layers = {**layers, "sliding_window": layers["sliding_window"] + 1, "vocab_size": target.vocab_size}
    if "swa_window_size" in given:
        layers = {**layers, "sliding_window": given["swa_window_size"]}
    # `use_swa` makes every layer slide, unless `layer_types` names some. Such layers are not causal by default.
    all_slide = given.get("use_swa") and "sliding_attention" not in (layers.get("layer_types") or ())
    if all_slide:
        layers = {**layers, "layer_types": ["sliding_attention"] * layers["num_hidden_layers"]}
    aux_layers = (
        given["aux_hidden_state_layer_ids"] if speculators else [layer + 1 for layer in given["target_layer_ids"]]
    )
    # The z-lab and Muse formats index transformers' hidden_states, whose last entry is taken after the final norm.
    normalised = not (speculators or deepspec) and aux_layers[-1] == len(target.layers)
    hidden_state_spec = (
        HiddenStateSpec(aux_layers=tuple(aux_layers[:-1]), final="all")
        if normalised
        else HiddenStateSpec(aux_layers=tuple(aux_layers))
    )
    head = _llama_head("block", layers, target, hidden_state_spec, family="qwen3")

    both_ways = muse or all_slide or given.get("sliding_window_non_causal")
    causal_override = given.get("is_causal", given.get("causal", False if both_ways else None))
    markov_rank = given.get("markov_rank", 0)
    predicts_next = deepspec or specforge_dspark or _drafts_a_whole_block(config)
    block = BlockDraftConfig(
        size=given["block_size"],
        mask_token=given["mask_token_id"],
        first_slot=int(not given.get("sample_from_anchor", predicts_next)),
        causal=tuple(
            bool(layer.window if causal_override is None else causal_override) for layer in head.architecture.layers
        ),
        window_from_anchor=speculators,
        embedding_scale=given.get("input_embedding_scale", 1.0),
        logit_scale=given.get("output_multiplier", 1.0),
        logit_cap=given.get("final_logit_softcapping", 0.0),
        markov_rank=markov_rank,
        markov_type=given.get("markov_head_type", "vanilla").lower(),
        confidence=bool(given.get("enable_confidence_head")),
        confidence_with_markov=bool(markov_rank and given.get("confidence_head_with_markov", True)),
    )
    if any(type(value) is not int or value < 0 for value in (block.size, block.mask_token, markov_rank)):
        raise UnsupportedHeadError("its block_size, mask_token_id and markov_rank must be integers, and not negative")
    if not all(map(math.isfinite, (block.embedding_scale, block.logit_scale, block.logit_cap))):
        raise UnsupportedHeadError("one of its scales is not finite")
    if block.markov_type not in ("vanilla", "gated", "rnn"):
        raise UnsupportedHeadError(f"a Markov head of type '{block.markov_type}' is not supported")
    if block.mask_token >= head.architecture.vocab_size or block.size <= block.first_slot:
        raise UnsupportedHeadError("its mask_token_id or block_size is out of range")
    return replace(
        head,
        method=method,
        block=block,
        draft_vocab_size=config.get("draft_vocab_size") or head.draft_vocab_size,
        renames={"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm.", "logit_head.": ""},
    )


def _dflash2(config: Config, target: Architecture) -> Head:
    if "speculators_model_type" in config:
        config = {**_DFLASH2_SIZES, "sliding_window_non_causal": True, **_block_values(config)}
    head, given = _block("dflash", config, target), _block_values(config)
    sizes = {key: given[key] for key in _DFLASH2_SIZES}
    for key, size in sizes.items():
        if type(size) is not int or size < 1:
            raise UnsupportedHeadError(f"its {key} cannot be {size!r}")
    if head.architecture.hidden_size % sizes["conv_group_size"]:
        raise UnsupportedHeadError("its conv_group_size does not divide its hidden size")
    if sizes["selector_top_k"] > head.architecture.vocab_size:
        raise UnsupportedHeadError("its selector_top_k is larger than its vocabulary")
    if head.draft_vocab_size != head.architecture.vocab_size:
        raise UnsupportedHeadError("DFlash2 with a reduced vocabulary is not supported")
    assert head.block is not None
    # z-lab's code saves the codebooks as embeddings, and also reads them without `.weight`.
    codebooks = (f"candidate_selector.{name}_codebook" for name in ("predecessor", "successor"))
    renames = {**head.renames, **{f"{name}.weight": name for name in codebooks}}
    return replace(head, network="dflash2", block=replace(head.block, **sizes), renames=renames)


def _drafts_a_whole_block(config: Config) -> bool:
    """Whether a speculators config drafts `block_size` tokens. That implies `sample_from_anchor` if it is not given."""
    methods = config.get("speculators_config", {}).get("proposal_methods") or [{}]
    return bool(methods[0].get("speculative_tokens") == config.get("block_size", -1))


def _native_mtp(config: Config, target: Architecture) -> Head:
    config = config.get("text_config") or config
    family = config.get("model_type")
    if family not in NATIVE_MTP_FAMILIES:
        raise UnsupportedHeadError(
            "native MTP is supported for GLM-4.5, ERNIE 4.5, DeepSeek-V3 and Qwen3.5, "
            f"and it is of the family '{family}'"
        )
    _require_same("family", family, target.config.model_type)
    if not any(map(config.get, _MTP_LAYER_COUNTS)):
        raise UnsupportedHeadError(f"its config declares no MTP layer ({' or '.join(_MTP_LAYER_COUNTS)})")
    if config.get("mtp_use_dedicated_embeddings"):
        raise UnsupportedHeadError("an MTP layer with mtp_use_dedicated_embeddings is not supported")
    layers = tuple(layer for layer in target.layers if not layer.recurrent)[-1:]
    architecture = replace(target, vocab_size=config["vocab_size"], layers=layers)
    return Head(
        "mtp", "native_mtp", architecture, HiddenStateSpec(final="all"), config["hidden_size"], architecture.vocab_size
    )


def _gemma4(config: Config, target: Architecture) -> Head:
    if config["model_type"] != "gemma4_assistant":
        raise UnsupportedHeadError(f"'{config['model_type']}' is not supported")
    _require_same("family", "gemma4_text", target.config.get_text_config().model_type)
    assistant = AutoConfig.for_model(**config)
    text = assistant.get_text_config()
    # The assistant reads the KV of the target's last sliding and last full layer, among those that compute KV.
    sources = {bool(layer.window): index for index, layer in enumerate(target.layers) if layer.source is None}
    kv_layers = sources[True], sources[False]
    for index, kind in enumerate(text.layer_types):
        in_head, in_target = text.per_layer_config[index], target.layers[sources[kind == "sliding_attention"]]
        _require_same("KV shape", (in_head.num_key_value_heads, in_head.head_dim), in_target[:2])
    sliding, full = (target.layers[index] for index in kv_layers)
    # transformers' window includes both ends here.
    layers = sliding._replace(window=text.sliding_window + 1), full
    architecture = replace(
        target, config=assistant, vocab_size=text.vocab_size, hidden_size=text.hidden_size, layers=layers
    )
    hidden_state_spec = HiddenStateSpec(kv_layers=kv_layers, final="last")
    return Head("mtp", "gemma4", architecture, hidden_state_spec, assistant.backbone_hidden_size, text.vocab_size)
