"""The logic of scripts/gpu_check. `scripts/gpu_check --rehearse` runs the rest of it."""

import re
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers

sys.path.append(str(Path(__file__).parents[2] / "scripts"))

import gpu_checks
from gpu_checks import bundle, checkpoints, parts, tests
from gpu_checks.limits import ModelWork
from gpu_checks.options import Options
from gpu_checks.report import Machine, PartResult, Report
from gpu_checks.tables import format_report, target_rows

from minedraft.runtime.backends.noise import gumbel_noise

MACHINE = Machine(["H100"], False, "16 cores", {}, None)


def options(folder, **changes):
    return Options(**{"rehearsal": True, "gpus": 0, "models_folder": str(folder), "acceptance": 0.8, **changes})


def test_every_test_that_a_part_names_exists():
    for name in (*tests.KERNELS, *tests.BITS, *tests.RANKS, *tests.SERVER):
        file, _, function = name.partition("::")
        assert re.search(rf"^def {function.partition('[')[0]}", (gpu_checks.ROOT / file).read_text(), re.MULTILINE), (
            name
        )


def test_parts_that_all_hang_stay_within_the_limits_and_each_still_gets_its_time():
    expected = [part.seconds for part in parts.PARTS.values() if part.default and part.gpus == 1]
    left = parts.TOTAL_SECONDS
    for index, seconds in enumerate(expected):
        limit = parts.time_limit(seconds, sum(expected[index + 1 :]), left)
        assert seconds <= limit < 8 * 60
        left -= limit
    assert left >= 0 and parts.TOTAL_SECONDS < 15 * 60


FAULTY_PARTS = """
import os, time

def raises(options, recorder):
    with recorder.attempt("first"):
        raise ValueError("no good")
    recorder.figures("second", value=1)

def crashes(options, recorder):
    recorder.figures("second", value=1)
    os._exit(3)

def interrupts(options, recorder):
    recorder.error("first", "no good")
    os.kill(os.getppid(), 15)
    time.sleep(1000)

def hangs(options, recorder):
    time.sleep(1000)
"""


@pytest.mark.slow
def test_a_part_that_raises_crashes_or_hangs_keeps_its_other_results(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_PARTS)
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    raised, crashed, hung = (
        parts.run_part(f"faulty:{name}", options(tmp_path), tmp_path / "result.json", limit)
        for name, limit in (("raises", 200), ("crashes", 200), ("hangs", 1))
    )
    assert (raised.status, crashed.status, hung.status) == ("failed", "failed", "timed out")
    assert raised.figures == crashed.figures == {"second": {"value": 1}}
    assert "ValueError: no good" in raised.errors["first"] and crashed.errors == {"process": "It ended with status 3."}


@pytest.mark.slow
def test_a_check_that_is_stopped_keeps_the_results_of_the_running_part(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_PARTS)
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    monkeypatch.setitem(parts.PARTS, "bits", parts.Part("faulty:interrupts", "", 100))
    report, path = Report(MACHINE, ""), tmp_path / "report.json"
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as the command does
    try:
        with pytest.raises(KeyboardInterrupt):
            parts.run_parts(["bits"], options(tmp_path), report, path, tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert Report.read(path).parts == {"bits": PartResult("interrupted", errors={"first": "no good"})}


def test_each_target_is_met_missed_or_not_measured():
    speed = {
        "plain, one request": {"ms_per_step": 6.0, "share_of_limit": 0.8},
        "plain, full batch": {
            "ms_per_step": 16.0,
            "share_of_limit": 0.7,
            "idle_between_passes": 0.01,
            "idle_by_nvidia_smi": 0.06,
        },
        "EAGLE-3, one request": {"ms_per_round": 7.8},
    }
    results = {
        "speed": PartResult(figures=speed),
        "baseline": PartResult(figures={"one request": {"ms_per_step": 9.0}}),
    }
    report = Report(MACHINE, "random", results)
    assert [row[2:] for row in target_rows(report)[:7]] == [
        *(["0.800", "met"], ["0.700", "MISSED"], ["1.500", "met"], ["", "not measured"]),
        *(["", "not measured"], ["0.060", "MISSED"], ["1.300", "met"]),
    ]
    assert format_report(report).count("MISSED") == 2


def test_the_work_of_a_pass_is_counted_from_the_weights_that_transformers_makes(tmp_path):
    config = transformers.Qwen3Config(**checkpoints.config_values(options(tmp_path, rehearsal=False).sizes.target))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in transformers.Qwen3ForCausalLM(config).named_parameters()}
    assert sum(sizes.values()) == 8_190_735_360  # Qwen3-8B
    layers, work = sum(size for name, size in sizes.items() if "proj" in name), ModelWork(str(tmp_path))
    assert work.decode_bytes(64, 2000) == 2 * (layers + sizes["lm_head.weight"]) + 64 * 2000 * 147_456
    assert work.prefill_flops(2000) / (2 * 2000 * layers) == pytest.approx(1.04, abs=0.005)  # 4% is attention


@pytest.mark.slow
@pytest.mark.parametrize("acceptance", [0.3, 0.8])
@torch.inference_mode()
def test_random_models_agree_at_the_imposed_rate(tmp_path, acceptance):
    wanted, positions = options(tmp_path, acceptance=acceptance), 2000
    tokens = torch.randint(1024, (20, 100), generator=torch.Generator().manual_seed(0))
    keys = torch.tensor([[0, 0, position, 0] for position in range(positions)])
    samples = []
    for folder in (checkpoints.target(wanted), checkpoints.draft_model(wanted)):
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits.flatten(0, 1).float()
        samples.append((logits / checkpoints.TEMPERATURE + gumbel_noise(keys, 1024)).argmax(1))
    assert (samples[0] == samples[1]).float().mean() == pytest.approx(acceptance, abs=0.04)


def test_the_bundle_has_what_the_project_imports_and_nothing_that_must_suit_the_gpu():
    packages = bundle.packages("3.12")
    assert {"llguidance", "fastapi", "starlette", "prometheus-client", "nvidia-pytriton", "grpcio"} <= packages.keys()
    assert {"peft", "accelerate"} <= packages.keys()  # the LoRA tests import them
    assert packages["numpy"].startswith("1.") and not {"torch", "triton", "tokenizers", "pyzmq"} & packages.keys()
