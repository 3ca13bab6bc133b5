"""Makes a small checkpoint with random weights from a published config, keeping its keys and its quantisation."""

import json
import re
import shutil
from fnmatch import fnmatchcase

import torch
import transformers
from safetensors.torch import load_file, save_file

from minedraft.drafters.heads.eagle import Eagle
from minedraft.drafters.heads.weights import HEAD_CLASSES, checkpoint_tensors
from support import formats, models

_LAYERS, _VOCABULARY = 6, 8192  # six layers have one of each type in every family
# Large enough that the weights outweigh the noise in a process's memory, and that FP8's blocks divide every matrix.
_LIMITS = {
    **dict.fromkeys(("hidden_size", "backbone_hidden_size", "intermediate_size", "intermediate_size_mlp"), 768),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank"), 256),
    **dict.fromkeys(("num_hidden_layers", "num_target_layers"), _LAYERS),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY),
    **dict.fromkeys(("num_attention_heads", "num_local_experts"), 6),
    **dict.fromkeys(("num_experts", "n_routed_experts"), 16),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_global_key_value_heads", "linear_num_key_heads", "num_key_value_heads"), 2),
    "draft_vocab_size": _VOCABULARY // 4,
}
_LLAMA4_EXPERTS = re.compile(r"(.+feed_forward\.experts)\.(gate_up_proj|down_proj)")


def shrink(config):
    """Returns a target's or a head's config with smaller sizes."""
    small = {}
    for key, value in config.items():
        if key == "vision_config":
            value = value | {"depth": 1, "num_hidden_layers": 1}
        elif isinstance(value, dict) and key != "quantization_config":
            value = shrink(value)
        elif isinstance(value, list) and key.endswith("layer_ids"):
            value = list(range(len(value)))
        elif isinstance(value, list) and key != "architectures" and len(value) == config.get("num_hidden_layers"):
            value = value[:_LAYERS]
        elif value and key.endswith(("token_id", "token_index")):
            value = 2 if key.startswith("eos") else min(value, _VOCABULARY - 1)
        elif value and key in _LIMITS:
            value = min(value, _LIMITS[key])
        small[key] = value
    if "num_key_value_heads" in config and config["num_key_value_heads"] == config["num_attention_heads"]:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def write_configs(file, folder, change=lambda config: config):
    """Makes a folder of only configs. ModelOpt's file is NAME.hf_quant_config.json, beside NAME.json."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(change(json.loads(file.read_text()))))
    if (declaration := file.with_suffix(".hf_quant_config.json")).exists():
        shutil.copyfile(declaration, folder / "hf_quant_config.json")
    return folder


def add_weights(folder):
    """Gives a folder of configs a tokenizer, and random weights with the names that transformers saves."""
    text = (folder / "config.json").read_text()
    values = json.loads(text.replace('"kimi_k2"', '"deepseek_v3"'))
    declared = values.pop("quantization_config", None) or values.get("text_config", {}).pop("quantization_config", None)
    if (folder / "hf_quant_config.json").exists():
        declared = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    auto = transformers.AutoModelForImageTextToText if "vision_config" in values else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(**values)
    torch.manual_seed(0)
    dtype = config.dtype or (torch.bfloat16 if declared else torch.float32)
    model = auto.from_config(config, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    for name, tensor in model.requires_grad_(False).named_parameters():
        if name.endswith(
            "q_norm.weight"
        ):  # Gemma 4 does not scale its scores, so with ones rounding changes its logits
            tensor *= 0.05
    models.save(model, folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(text)
    if declared:
        tensors = _quantised(load_file(folder / "model.safetensors"), declared)
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")


def add_head_weights(folder, head):
    """Gives a head's folder random weights, without the tables that it can take from its target."""
    if head.network == "gemma4":
        return add_weights(folder)
    network = Eagle(head, bias=True) if head.network == "eagle" else HEAD_CLASSES[head.network](head)
    shared = ("embed_tokens.weight", *["lm_head.weight"] * (network.d2t is None))
    tensors = {
        key: (torch.randn(each.shape) * 0.02).bfloat16() if each.is_floating_point() else torch.zeros_like(each)
        for key, each in checkpoint_tensors(network).items()
        if key not in shared
    }
    return save_file(tensors, folder / "model.safetensors")


def _quantised(tensors, declared):
    write, result = _writer(declared), {}
    for key, tensor in _with_llama4_experts_apart(tensors):
        layer = key.removesuffix(".weight")
        if declared.get("quant_method") == "mxfp4" and tensor.ndim == 3:  # gpt-oss's experts
            packed = formats.mxfp4(tensor.mT.flatten(0, 1).float())[0]
            result[f"{key}_blocks"] = packed["weight"].view(len(tensor), tensor.shape[2], -1, 16)
            result[f"{key}_scales"] = packed["weight_scale"].view(len(tensor), tensor.shape[2], -1)
        elif write and tensor.ndim == 2 and formats.is_projection(layer) and not _is_left_out(layer, declared):
            result |= {f"{layer}.{name}": each for name, each in write(tensor.float())[0].items()}
        else:
            result[key] = tensor
    return result


def _with_llama4_experts_apart(tensors):
    """llm-compressor gives each of Llama 4's experts linear layers of its own."""
    for key, tensor in tensors.items():
        if match := _LLAMA4_EXPERTS.fullmatch(key):
            parts = ("gate", "up") if match[2] == "gate_up_proj" else ("down",)
            for part, stacked in zip(parts, tensor.mT.chunk(len(parts), dim=1), strict=True):
                yield from ((f"{match[1]}.{index}.{part}_proj.weight", each) for index, each in enumerate(stacked))
        else:
            yield key, tensor


def _writer(declared):
    if "quant_algo" in declared:
        return formats.FORMATS[f"modelopt-{declared['quant_algo'].lower()}"].write
    method = declared["quant_method"]
    if method == "fp8":
        return formats.FORMATS["fp8-block"].write if declared.get("weight_block_size") else _static_fp8
    if method == "compressed-tensors":
        (group,) = declared["config_groups"].values()
        weights = group["weights"]
        if weights["type"] == "float":
            return formats.FORMATS[f"ct-fp8-{weights['strategy']}"].write
        return lambda weight: _packed_integers(weight, weights["num_bits"], weights["group_size"])
    return None if method == "mxfp4" else formats.FORMATS[method].write


def _static_fp8(weight):
    tensors, values = formats.FORMATS["modelopt-fp8"].write(weight)
    names = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}
    return {names.get(name, name): each for name, each in tensors.items()}, values


def _packed_integers(weight, bits, group_size):
    """Random codes in compressed-tensors' pack-quantized layout."""
    outputs, inputs = weight.shape
    return {
        "weight_packed": torch.randint(-(2**31), 2**31, (outputs, inputs * bits // 32), dtype=torch.int32),
        "weight_scale": torch.full((outputs, inputs // group_size), 0.08 / 2**bits, dtype=torch.bfloat16),
        "weight_shape": torch.tensor(weight.shape),
    }, None


def _is_left_out(layer, declared):
    patterns = (
        each for key in ("ignore", "exclude_modules", "modules_to_not_convert") for each in declared.get(key, ())
    )
    return "vision" in layer or any(
        re.match(each[3:], layer) if each.startswith("re:") else fnmatchcase(layer, each) for each in patterns
    )
