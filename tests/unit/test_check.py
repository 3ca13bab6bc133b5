"""`minedraft check` says from configs alone what `serve` would do."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from minedraft import machine
from minedraft.cli.main import main
from support import models, shrunken
from support.commands import FREE_PORTS
from support.engines import load_worker
from support.resident import load_measured

# Llama 2 13B's sizes, with fewer layers. Each has 4 * 5120² + 3 * 5120 * 13824 + 2 * 5120 parameters.
LARGE = {"model_type": "llama", "hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40}
LARGE |= {"num_hidden_layers": 4, "vocab_size": 32000, "max_position_embeddings": 4096, "dtype": "float16"}
LAYERS, TABLE = 4 * 317_204_480, 32000 * 5120


def configs_only(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def check(capsys):
    def run(*arguments):
        assert main(["check", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_gpus_that_this_machine_lacks_can_be_planned_for(check, tmp_path):
    target = configs_only(tmp_path / "target", LARGE)
    head = configs_only(tmp_path / "head", LARGE | {"num_hidden_layers": 1})
    result = check(target, "--target-device", "cuda:90,91", "--draft-model", head, "--draft-device", "cuda:92")
    assert result["target"]["parameters"] == LAYERS + 2 * TABLE + 5120
    # Each rank has half of the layers and of the LM head, and the whole embedding table.
    assert result["target"]["weight_bytes"] == pytest.approx(LAYERS + 3 * TABLE, rel=1e-4)
    assert result["target"]["kv_bytes_per_token"] == 4 * 2 * 5120 == 2 * result["drafter"]["kv_bytes_per_token"]
    assert (result["method"], result["drafter"]["path"], result["tokenizer_checked"]) == ("eagle", "eagle head", False)
    assert "no GPU 'cuda:90,91'" in result["problem_here"]


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_needed(check, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 3_000_000_000)
    target = configs_only(tmp_path / "target", LARGE)
    models.byte_tokenizer().save_pretrained(target)
    flags = (target, "--target-device", "cpu", "--max-model-len", "1k")
    problem = check(*flags)["problem_here"]
    assert "3.2 GB of weights" in problem
    assert main(["serve", *flags, "--port", "0", *FREE_PORTS]) == 1 and problem in capsys.readouterr().err
    assert check(*flags, "--quantization", "int4")["problem_here"] is None


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"model_type": "t5"}, (), "is not a causal language model"),
        ({"hidden_act": "none"}, (), "transformers cannot build a model"),
        ({}, ("-tp", "3"), "choose from 1, 2, 4, 5, 8, 10, 20, 40"),
        ({}, ("--max-model-len", "8k"), "beyond the 4096 positions"),
    ],
)
def test_a_refusal_is_the_one_that_serve_gives(changes, flags, reason, tmp_path, capsys):
    target = configs_only(tmp_path / "target", LARGE | changes)
    models.byte_tokenizer().save_pretrained(target)
    errors = []
    for command in ("check", "serve"):
        assert main([command, target, *flags, "--target-device", "cpu", "--port", "0", *FREE_PORTS]) == 1
        errors.append(capsys.readouterr().err.splitlines()[-1])
    assert errors[0] == errors[1] and reason in errors[0]


def test_a_quantised_checkpoint_without_a_dtype_runs_in_16_bits(check, tmp_path):
    config = LARGE | {"dtype": None, "quantization_config": {"quant_method": "fp8"}}
    result = check(configs_only(tmp_path / "target", config), "--target-device", "cpu")["target"]
    assert (result["precision"], result["kv_bytes_per_token"]) == ("FP8", 4 * 2 * 5120 * 2)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_path_and_the_sizes_are_those_of_a_loaded_model(family, check, tmp_path, caplog):
    model = models.tiny_model(models.tiny_config(family))
    folder = models.save(model, tmp_path)
    predicted = check(folder, "--target-device", "cpu")["target"]
    with caplog.at_level(logging.INFO, "minedraft"):
        cache = load_worker(folder).model.kv_cache
    assert f"{predicted['path']} on {predicted['kernels']}" in caplog.text
    assert predicted["weight_bytes"] == sum(each.nbytes for each in model.parameters())
    assert predicted["kv_bytes_per_token"] == sum(each.keys[0].nbytes + each.values[0].nbytes for each in cache) // 4


def test_the_report_names_both_models_and_a_window(tiny_folders, tmp_path, capsys):
    target = Path(shutil.copytree(tiny_folders[0], tmp_path / "target"))
    config = json.loads((target / "config.json").read_text()) | {"model_type": "mistral", "sliding_window": 32}
    (target / "config.json").write_text(json.dumps(config))
    assert main(["check", str(target), "--draft-model", tiny_folders[1], "--target-device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert "drafting with draft_model" in report and f"Drafter: {tiny_folders[1]}" in report
    assert "512 B for each of the last 32 tokens" in report and report.endswith("It fits here.\n")


@pytest.mark.slow
def test_the_estimate_is_within_a_tenth_of_a_quantised_moes_memory(check, tmp_path):
    config = LARGE | {"model_type": "qwen3_moe", "dtype": "bfloat16", "num_hidden_layers": 2, "head_dim": 128}
    config |= {"num_key_value_heads": 8, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    shrunken.add_weights(Path(folder := configs_only(tmp_path / "target", shrunken.shrink(config))))
    # The estimate is of the weights, so the cache and the requests' state are kept small.
    _, size = load_measured(
        lambda: load_worker(folder, dtype="auto", max_model_len=32, num_kv_blocks=8, max_num_seqs=1)
    )
    assert check(folder, "--target-device", "cpu")["target"]["weight_bytes"] == pytest.approx(size, rel=0.1)
