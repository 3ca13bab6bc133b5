"""The GPU kernels against plain torch and the CPU's own."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minedraft.protocol import Sampling
from minedraft.runtime.gpu import attention, picking
from minedraft.runtime.gpu.kernels import GpuKernels
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.site import find_site
from minedraft.sampling.picking import Pick, noise_keys, pick_tokens
from minedraft.settings import WorkerSettings
from support.attention import Case

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SHARED_MEMORY = {"sm_80": 163 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_and_the_kv_write_equal_torch_on_ragged_batches(kernel_device, dtype):
    if kernel_device == "cpu" and dtype == torch.bfloat16:
        pytest.skip("the interpreter cannot multiply bfloat16 matrices")
    seeds = range(25) if kernel_device != "cpu" else range(6) if dtype == torch.float32 else (6, 7)
    for seed in seeds:
        Case.random(seed, longest=30 if kernel_device == "cpu" else 300).compare(
            GpuKernels(), dtype, TOLERANCES[dtype], kernel_device
        )


@pytest.mark.parametrize(("seed", "window"), [(2, 0), (5, 300)])
def test_a_long_context_is_split_between_programs(kernel_device, seed, window, monkeypatch):
    merges, merge = [], attention.merge_kernel.run
    monkeypatch.setattr(
        attention.merge_kernel, "run", lambda *given, **options: merges.append(merge(*given, **options))
    )
    case = Case.random(seed, longest=900)
    case = replace(case, shape=case.shape._replace(window=window), cuts=[len(each) - 2 for each in case.qkv])
    assert max(case.cuts) > 300
    case.compare(GpuKernels(), torch.float32, 2e-5, kernel_device, prefill=False)
    assert merges


def samplings(rows):
    seeds = [(row * 0x9E3779B97F4A7C15) % 2**64 for row in range(rows)]
    return [Sampling(temperature=row % 3 * 0.6, seed=seed, choice=row % 4) for row, seed in enumerate(seeds)]


@pytest.mark.parametrize("size", [1, 259, 5001])
def test_picking_equals_torch_and_the_cpu_kernel(kernel_device, size):
    """So a CPU drafter can serve a GPU verifier."""
    torch.manual_seed(0)
    scores = torch.randn(24, size + 2)[:, :size]
    scores[::2, 1:4100] = -torch.inf  # as after a filter, which may leave whole chunks empty
    picks = [Pick(sampling, 70_001 * row) for row, sampling in enumerate(samplings(24))]
    tokens, confidence = pick_tokens(GpuKernels(), scores.clone().to(kernel_device), picks)
    expected, expected_confidence = pick_tokens(Kernels(), scores.clone(), picks)
    on_cpu = pick_tokens(find_site(WorkerSettings(model=""), drafting=True).kernels, scores.clone(), picks)[0]
    assert tokens.tolist() == expected.tolist() == on_cpu.tolist()
    torch.testing.assert_close(confidence.cpu(), expected_confidence, atol=0, rtol=1e-4)


def test_the_noise_itself_agrees_to_rounding(kernel_device):
    """Between two tokens of equal score, the confidence is the sigmoid of the difference in noise."""
    keys = noise_keys([Pick(Sampling(temperature=1, seed=2**64 - 1 - row), row) for row in range(100)])
    expected = Kernels().pick(torch.zeros(100, 2), keys)[1]
    got = picking.pick(torch.zeros(100, 2, device=kernel_device), keys.to(kernel_device))[1]
    torch.testing.assert_close(got.cpu(), expected, atol=1e-6, rtol=0)


def test_every_kernel_compiles_for_three_gpus_and_fits_their_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, str(Path(__file__).with_name("compile_kernels.py"))]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout)
    kernels = {name for module in (attention, picking) for name in vars(module) if name.endswith("_kernel")}
    assert {(each["kernel"], each["target"]) for each in compiled} == {
        (name, gpu) for name in kernels for gpu in SHARED_MEMORY
    }
    assert all(each["bytes"] and each["shared"] <= SHARED_MEMORY[each["target"]] for each in compiled), compiled
