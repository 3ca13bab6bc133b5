#!/usr/bin/env python3
"""Time the CPU's forward pass with no adapter, with one, and with a different one for each sequence.

The adapters are random, and cover every linear layer of a Llama-shaped model but its output head.
It reports CPU time on one core, which other work on the machine disturbs little.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from minedraft.bench.report import table
from minedraft.checkpoints.parameters import model_parameters
from minedraft.checkpoints.workers import read_model
from minedraft.machine import allowed_cores
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.loader import load_model
from minedraft.runtime.model_runner import ModelRunner
from minedraft.settings import DEFAULT_MODEL, WorkerSettings

PASSES = ((1, 1), (8, 1), (8, 16))  # (sequences, tokens of each)
NUM_ADAPTERS = 8


def write_adapter(model: str, folder: Path, rank: int) -> None:
    tensors = {}
    for each in model_parameters(model, read_model(WorkerSettings(model=model)).architecture.config):
        if each.kind == "linear":
            tensors[f"{each.layer}.lora_A.weight"] = torch.randn(rank, each.inputs) / 100
            tensors[f"{each.layer}.lora_B.weight"] = torch.randn(each.outputs, rank) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


def time_pass(model: ModelRunner, adapters: list[int], length: int) -> float:
    assert model.adapters
    count = len(adapters)
    metadata = AttentionMetadata.of([SequenceSpan(0, length, [index], 1) for index in range(count)])
    started = time.process_time()
    model.adapters.select(adapters, [length] * count, [1] * count)
    model.execute(torch.arange(count * length), metadata)
    return time.process_time() - started


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(flags.model, Path(folder), flags.rank)
        modules = dict.fromkeys(map(str, range(NUM_ADAPTERS)), folder)  # each is loaded separately
        device = f"cpu:{min(allowed_cores())}"
        model = load_model(WorkerSettings(model=flags.model, device=device, lora_modules=modules, max_model_len=16))
    torch.set_num_threads(model.info.torch_threads)
    rows = []
    for count, length in PASSES:
        mixes = [0] * count, [1] * count, list(range(1, count + 1))
        runs = [[time_pass(model, mix, length) for mix in mixes] for _ in range(flags.repeats)]
        rows.append(
            [str(count), str(length), *(f"{1000 * statistics.median(each):.0f}" for each in zip(*runs, strict=True))]
        )
    print(table(("sequences", "tokens of each", "no adapter, ms", "one adapter", "one for each"), rows))


if __name__ == "__main__":
    main()
