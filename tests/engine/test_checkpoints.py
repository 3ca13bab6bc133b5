"""A checkpoint is served exactly, or is refused with a message that names the file or the tensor."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, LlamaForCausalLM

from minedraft.checkpoints.tensors import StoredTensors
from minedraft.errors import StartupError
from minedraft.runtime.models.generic import GenericForward
from minedraft.runtime.weights import read_weights
from support import models
from support.engines import Harness, load_worker
from support.oracle import Oracle

PROMPT = list(range(10, 23))
LAYER = "model.layers.1"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_folders, tmp_path):
    return Path(shutil.copytree(tiny_folders[0], tmp_path / "model"))


def change_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def change_tensors(folder, changes):
    save_file(load_file(folder / "model.safetensors") | changes, folder / "model.safetensors", {"format": "pt"})


def serve(folder, **settings):
    return Harness(load_worker(str(folder), **settings)).generate(PROMPT, ignore_eos=True).ids


def refusal(folder, **settings):
    with pytest.raises(StartupError) as raised:
        serve(folder, **settings)
    assert "\n" not in str(raised.value)
    return str(raised.value).replace(str(folder), "")


def to_fp8(folder, scale_name):
    """Stores the projections in FP8 with one scale each, as NVIDIA's ModelOpt does."""
    changes = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "proj" in name:
            changes[name] = (tensor * 64).to(torch.float8_e4m3fn)
            changes |= {name.replace("weight", scale_name): torch.tensor(1 / 64)} if scale_name else {}
    change_tensors(folder, changes)


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.q_proj.weight_scale",
        f"{LAYER}.self_attn.o_proj.bias",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.self_attn.sinks",
        f"{LAYER}.mlp.up_proj.lora_A.weight",
        f"{LAYER}.post_feedforward_layernorm.weight",
        "model.embed_tokens.weight_scale",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_its_layer_would_not_use_is_refused(folder, name):
    change_tensors(folder, {name: torch.ones(64)})
    assert f"{name} in model.safetensors would go unused" in refusal(folder)


def test_tensors_of_parts_that_are_not_run_are_ignored(folder, tiny_oracle):
    names = (
        *("model.layers.2.eh_proj.weight", "model.mtp_layers.0.input_proj.weight", "mtp.fc.weight", "score.weight"),
        *("vision_tower.encoder.layers.0.mlp.fc1.weight", "model.visual.blocks.0.attn.qkv.weight"),
        *(f"{LAYER}.self_attn.rotary_emb.{table}" for table in ("inv_freq", "cos_cached")),
    )
    change_tensors(folder, {name: torch.ones(8) for name in names})
    assert serve(folder) == tiny_oracle.greedy(PROMPT, 16)


@pytest.mark.parametrize("prefix", ["transformer.", ""])
def test_gpt2_loads_with_its_saved_masks_and_tied_head_and_not_with_a_scale(tmp_path, prefix):
    models.save(models.tiny_model(models.tiny_config("gpt2", tie_word_embeddings=True)), tmp_path)
    file, expected = tmp_path / "model.safetensors", Oracle(str(tmp_path)).greedy(PROMPT, 16)
    tensors = {name.replace("transformer.", prefix): each for name, each in load_file(file).items()}
    tensors |= {f"{prefix}h.0.attn.{name}": torch.ones(1) for name in ("bias", "masked_bias")}
    save_file(tensors | {"lm_head.weight": tensors[f"{prefix}wte.weight"].clone()}, file, {"format": "pt"})
    assert serve(tmp_path) == expected
    change_tensors(tmp_path, {f"{prefix}h.0.mlp.c_fc.SCB": torch.ones(1)})
    assert "h.0.mlp.c_fc.SCB" in refusal(tmp_path)


def test_an_unused_tensor_of_an_expert_is_refused(tmp_path):
    config = models.tiny_config("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    models.save(models.tiny_model(config), tmp_path)
    change_tensors(tmp_path, {f"{LAYER}.mlp.experts.1.down_proj.scales": torch.ones(1)})
    assert "would go unused" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "declaration", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo 'W4A8_AWQ' is not one"),
        ("quantize_config.json", {"bits": 4}, "only in quantize_config.json"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "the key 'quantization'"),
        ("config.json", {"quantization_config": {"quant_method": "modelopt"}}, "ModelOpt's quant_algo None"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quant_method None"),
        ("config.json", {}, "down_proj.weight_scale in model.safetensors would go unused"),
    ],
)
def test_an_unknown_quantisation_is_refused_however_it_is_declared(folder, file, declaration, message):
    to_fp8(folder, "weight_scale")
    change_json(folder / file, **declaration)
    assert message in refusal(folder)


def test_quantised_weights_without_any_declaration_or_scale_are_refused(folder):
    to_fp8(folder, None)
    assert "has the type F8_E4M3, and its config.json declares no quantisation" in refusal(folder)


@pytest.mark.parametrize("tensor", ["lm_head.weight_scale", "model.embed_tokens.scales"])
def test_a_head_does_not_share_a_quantised_layer_of_its_target(folder, tensor):
    change_tensors(folder, {tensor: torch.ones(1)})
    tensors = StoredTensors("target", folder)
    with pytest.raises(StartupError, match=f"{tensor.rpartition('.')[0]} of 'target' is quantised"):
        tensors.embeddings(), tensors.output_head()


def test_a_linear_layer_with_a_forward_of_its_own_keeps_it(folder, monkeypatch):
    """compressed-tensors leaves the class nn.Linear, adds scales, and replaces `forward` on the instance."""
    from_pretrained = models.transformers.AutoModelForCausalLM.from_pretrained

    def with_scales(*arguments, **options):
        loaded = from_pretrained(*arguments, **options)
        for layer in (loaded[0] if isinstance(loaded, tuple) else loaded).model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight_scale = nn.Parameter(torch.tensor(0.5))
                layer.forward = lambda x, layer=layer: x @ (layer.weight * layer.weight_scale).T
        return loaded

    monkeypatch.setattr(models.transformers.AutoModelForCausalLM, "from_pretrained", with_scales)
    assert serve(folder, fuse=False) == Oracle(str(folder)).greedy(PROMPT, 16)


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.1), ("float16", 0.02), ("float32", 0.002)])
def test_the_start_up_check_allows_only_the_rounding_error_of_the_dtype(tiny_folders, monkeypatch, dtype, error):
    load_worker(tiny_folders[0], dtype=dtype, fuse=False)
    forward = GenericForward.__call__

    def wrong(*inputs):
        output = forward(*inputs)
        return output._replace(logits=output.logits * (1 + error))

    monkeypatch.setattr(GenericForward, "__call__", wrong)
    assert "logits differ from transformers' own" in refusal(tiny_folders[0], dtype=dtype, fuse=False)


@pytest.mark.parametrize("content", ['{"a": 1,}', "[]", ""])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX]
)
def test_a_file_that_is_not_a_json_object_is_named(folder, name, content):
    if name == INDEX:
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / name).write_text(content)
    assert f"/{name}': it is not" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("config.json", {"num_hidden_layers": 0}, "num_hidden_layers cannot be 0"),
        ("config.json", {"num_key_value_heads": 3}, "does not divide"),
        ("config.json", {"rms_norm_eps": -1.0}, "rms_norm_eps cannot be -1.0"),
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta cannot be 0"),
        ("config.json", {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ("config.json", {"hidden_act": "soft"}, "soft"),
        ("config.json", {"dtype": "float7"}, "float7"),
        ("config.json", {"intermediate_size": 90}, "down_proj.weight in model.safetensors is [64, 100]"),
        ("config.json", {"quantization_config": "fp8"}, ""),
        ("generation_config.json", {"eos_token_id": "</s>"}, 'eos_token_id has "</s>"'),
        ("generation_config.json", {"eos_token_id": [2, 260]}, "eos_token_id has 260"),
        ("generation_config.json", {"eos_token_id": [[2]]}, "eos_token_id has [2]"),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": 5}}, ""),
        ("tokenizer_config.json", {"eos_token": 5}, "eos_token"),
        ("tokenizer_config.json", {"model_max_length": "long"}, ""),
        ("special_tokens_map.json", {"eos_token": [5]}, ""),
    ],
)
def test_a_bad_value_names_its_file(folder, name, changes, cause):
    change_json(folder / name, **changes)
    message = refusal(folder)
    assert f"its {name}" in message or f"/{name}" in message
    assert cause in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", b"a\n{% for m in messages %}{{ m.content }\n", "line 2 of the chat template"),
        ("chat_template.jinja", b"caf\xe9", "utf-8"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "header"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    message = refusal(folder)
    assert name in message and cause in message


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"metadata": {}, "weight_map": ["model-1.safetensors"]}, "needs a weight_map"),
        ({"metadata": {}, "weight_map": {"lm_head.weight": "model-2.safetensors"}}, "model-2.safetensors, which is"),
        ({"metadata": 5, "weight_map": {"lm_head.weight": "model-1.safetensors"}}, ""),
    ],
)
def test_a_bad_index_is_named(folder, index, cause):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    change_json(folder / INDEX, **index)
    message = refusal(folder)
    assert INDEX in message and cause in message


def test_generation_settings_that_are_not_used_cannot_stop_a_start(folder, tiny_oracle):
    change_json(folder / "generation_config.json", max_new_tokens=-1, cache_implementation="none")
    assert serve(folder) == tiny_oracle.greedy(PROMPT, 16)


def test_weights_load_without_threads_whose_heaps_would_stay_resident(folder, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name) or start(thread))
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD", raising=False)
    read_weights("model", LlamaForCausalLM, str(folder), config=AutoConfig.from_pretrained(folder))
    assert not [name for name in started if name.startswith("ThreadPoolExecutor")]
