"""The flags that name LoRA adapters, and the adapters that are refused before a server starts."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from minedraft.checkpoints.lora import read_adapters
from minedraft.checkpoints.lora_layers import adapted_layers
from minedraft.cli.main import build_parser
from minedraft.cli.serving_flags import serving_deployment
from minedraft.errors import StartupError
from minedraft.launch.preflight import resolve
from minedraft.settings import WorkerSettings, from_parameters, to_parameters
from support.lora import MIXED, save_adapter

PARSER = build_parser()
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def deployment(line):
    return serving_deployment(PARSER.parse_args(["serve", *shlex.split(line)]))


@pytest.fixture(scope="module")
def good(tiny_oracle, tmp_path_factory):
    return save_adapter(tiny_oracle, tmp_path_factory.mktemp("adapter"), MIXED).folder


@pytest.fixture
def folder(good, tmp_path):
    return shutil.copytree(good, tmp_path / "adapter")


def read_layers(folder, oracle):
    (adapter,) = read_adapters(WorkerSettings(model="base", lora_modules={"mine": str(folder)}))
    return adapted_layers(adapter, oracle.model)


def test_both_forms_of_a_module_reach_only_the_verifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    second = shlex.quote(json.dumps({"name": "b", "path": "org/b", "base_model_name": "M"}))
    made = deployment(f"--model M --draft-model D --enable-lora --lora-modules a=./x=y {second} --max-loras 4")
    assert made.verifier.lora_modules == {"a": f"{tmp_path}/x=y", "b": "org/b"} and not made.drafter.lora_modules
    assert from_parameters(WorkerSettings, to_parameters(made.verifier)) == made.verifier


def test_vllm_backends_list_of_adapters_is_read(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"model": "M", "enable_lora": "true", "max_lora_rank": 16}))
    (tmp_path / "multi_lora.json").write_text(json.dumps({"doll": "/adapters/doll"}))
    verifier = deployment(f"--model-json {tmp_path}/model.json").verifier
    assert (verifier.lora_modules, verifier.max_lora_rank) == ({"doll": "/adapters/doll"}, 16)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-modules a=x", "needs --enable-lora"),
        ("--enable-lora --lora-modules a=x a=y", "'a' needs another name"),
        ("--served-model-name a b --enable-lora --lora-modules b=y", "'b' needs another name"),
        ("--enable-lora --lora-modules a=/no/folder", "'a'. The folder '/no/folder' does not exist"),
        ("--enable-lora --lora-modules a={model}", "'a'.* has no adapter_config.json"),
        ("--enable-lora --lora-modules a={good} --max-lora-rank 16", "'a': its rank is 21, and --max-lora-rank is 16"),
        ("--enable-lora --lora-modules a={good} --hf-overrides.num_hidden_layers 1", "'a': the model has no layer"),
    ],
)
def test_bad_flags_are_refused_before_the_start(tiny_folders, good, flags, message):
    with pytest.raises(StartupError, match=message):
        resolve(deployment(f"{tiny_folders[0]} {flags.format(model=tiny_folders[0], good=good)}"))


@pytest.mark.parametrize("module", ["a", "=x", '{"name": "a"}', '{"name": "a"', '{"name": "a", "path": "b", "c": 1}'])
def test_a_malformed_module_is_refused(module, capsys):
    with pytest.raises(SystemExit):
        PARSER.parse_args(["serve", "M", "--lora-modules", module])
    assert "error: argument --lora-modules" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"bias": "all"}, "bias is all"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        ({"r": "3"}, "not valid .*`r`"),
        ({"r": 0}, "ranks must be positive"),
        ({"r": 4}, r"is \[3, \d+\], and this model at rank 4 needs \[4, \d+\]"),
        ({"alpha_pattern": {"(": 1}}, "not valid"),
    ],
)
def test_a_config_that_asks_for_more_than_lora_is_refused(folder, tiny_oracle, changes, message):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(StartupError, match=f"adapter 'mine': .*{message}"):
        read_layers(folder, tiny_oracle)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{QUERIES}.lora_B.weight", None, "q_proj has no lora_B"),
        (f"{QUERIES}.lora_B.weight", torch.ones(32, 3), r"lora_B of .*q_proj is \[32, 3\]"),
        (f"{QUERIES}.lora_B.weight", torch.full((64, 3), torch.nan), "not finite"),
        (f"{QUERIES}.lora_B.weight", torch.ones(64, 3, dtype=torch.int8), "floats"),
        (f"{QUERIES}.lora_magnitude_vector", torch.ones(64), "lora_magnitude_vector is neither"),
        ("base_model.model.model.norm.lora_A.weight", torch.ones(3, 64), "model.norm, which is not a linear layer"),
        (
            "base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight",
            torch.ones(3, 64),
            "no layer .*experts",
        ),
        ("base_model.model.lm_head.base_layer.weight", torch.ones(260, 64), "replaces the weight of lm_head"),
        ("base_model.model.lm_head.base_layer.weight", torch.ones(262, 64), "replaces the weight of lm_head"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(folder, tiny_oracle, key, tensor, message):
    tensors = load_file(file := folder / "adapter_model.safetensors") | {key: tensor}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(StartupError, match=f"adapter 'mine': .*{message}"):
        read_layers(folder, tiny_oracle)


def test_a_bin_file_is_read_and_a_damaged_or_missing_one_is_refused(folder, good, tiny_oracle):
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"'mine': .* has no adapter_model\.safetensors"):
        read_layers(folder, tiny_oracle)
    torch.save(load_file(f"{good}/adapter_model.safetensors"), file := folder / "adapter_model.bin")
    torch.testing.assert_close(read_layers(folder, tiny_oracle), read_layers(good, tiny_oracle))
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(StartupError, match=r"'mine': .*adapter_model\.bin' cannot be read"):
        read_layers(folder, tiny_oracle)
