#!/usr/bin/env python3
"""Time each format of quantised checkpoint beside bfloat16, in turns, and compare its resident memory with its file.

The model has Llama 3.2 1B's shape, and random weights. The tests' code writes it, so this needs the dev extra.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from minedraft import machine
from minedraft.bench.report import table
from minedraft.checkpoints.hub import weight_files
from minedraft.checkpoints.workers import read_model
from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.device import init_device
from minedraft.runtime.loader import load_on_device
from minedraft.runtime.memory import release_freed_memory
from minedraft.runtime.model_runner import ModelRunner
from minedraft.settings import WorkerSettings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
formats, gguf_files = (importlib.import_module(f"support.{name}") for name in ("formats", "gguf_files"))

CONFIG = AutoConfig.for_model(
    "llama",
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "dtype": "bfloat16"},
)
GGUF_TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
DEFAULT_FORMATS = (
    *("fp8-block", "ct-fp8-channel", "modelopt-fp8", "ct-int8", "awq", "gptq", "ct-w4a16", "ct-mxfp4"),
    *("modelopt-nvfp4", *GGUF_TYPES),
)
CONTEXT = 64  # tokens in the cache


def shapes() -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {key: tuple(each.shape) for key, each in AutoModelForCausalLM.from_config(CONFIG).named_parameters()}


@cache
def random_weight(*shape: int) -> torch.Tensor:
    """Matrices of one shape have the same values, so that each format is quantised only a few times."""
    return torch.randn(shape) * 0.02 if len(shape) > 1 else torch.ones(shape)


def write_safetensors(kind: str, folder: Path) -> Path:
    quantise = cache(lambda shape: formats.FORMATS[kind].write(random_weight(*shape))[0])
    tensors: dict[str, torch.Tensor] = {}
    for key, shape in shapes().items():
        layer = key.removesuffix(".weight")
        if kind != "bfloat16" and formats.is_projection(layer):
            tensors |= {f"{layer}.{name}": each.contiguous().clone() for name, each in quantise(shape).items()}
        else:
            tensors[key] = random_weight(*shape).bfloat16()
    declared = {} if kind == "bfloat16" else {"quantization_config": formats.FORMATS[kind].config}
    AutoConfig.for_model(**CONFIG.to_dict(), **declared).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_gguf(file_type: str, folder: Path) -> Path:
    gguf, writer = gguf_files.gguf, gguf_files.start_file(folder / "model.gguf", CONFIG)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG.num_hidden_layers)
    quantise = cache(lambda shape, kind: gguf_files.quantise(random_weight(*shape).numpy(), kind))
    for key, shape in shapes().items():
        name = names.get_name(key, (".weight",))
        if len(shape) == 1:
            writer.add_tensor(name, random_weight(*shape).numpy())
        else:
            kind = gguf_files.kind_of(name.replace("token_embd", "output"), file_type)  # it is the output head too
            writer.add_tensor(name, quantise(shape, kind), raw_dtype=gguf.GGMLQuantizationType[kind])
    gguf_files.finish_file(writer)
    return folder / "model.gguf"


def write(kind: str, folder: Path) -> Path:
    """Returns the model's path. A folder that has it already is left as it is."""
    done = folder / ("model.gguf" if kind in GGUF_TYPES else "model.safetensors")
    if done.exists():
        return done if kind in GGUF_TYPES else folder
    folder.mkdir(parents=True, exist_ok=True)
    return (write_gguf if kind in GGUF_TYPES else write_safetensors)(kind, folder)


def resident_bytes() -> int:
    release_freed_memory()
    return psutil.Process().memory_info().rss


def load(path: Path, tokens: int) -> tuple[ModelRunner, list[str]]:
    """Returns the model, and its columns for the file's size and for how much the process grew."""
    settings = WorkerSettings(model=str(path), max_model_len=CONTEXT + tokens, max_num_seqs=1)
    torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
    context, checkpoint = init_device(settings, drafting=False), read_model(settings)
    before = resident_bytes()
    model = load_on_device(context, checkpoint, HiddenStateSpec())
    torch.set_num_threads(1)  # as in a worker, whose kernels have their own threads
    pass_of(model, 0, CONTEXT, 1)()
    resident, stored = resident_bytes() - before, sum(file.stat().st_size for file in weight_files(checkpoint.folder))
    return model, [f"{stored / 1e6:.0f}", f"{resident / stored:.2f}"]


def pass_of(model: ModelRunner, start: int, count: int, num_logits: int) -> Callable[[], object]:
    span = SequenceSpan(start, start + count, list(range(-(-(start + count) // model.info.block_size))), num_logits)
    return lambda: model.run(torch.arange(count) + 100, [span])


def seconds(run: Callable[[], object]) -> float:
    time.sleep(0.02)  # the other model's threads go to sleep
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def compare(model: ModelRunner, baseline: ModelRunner, count: int, repeats: int) -> str:
    """The median time of a pass, and how many times as fast as the baseline's it is. A long pass is prefill."""
    passes = [pass_of(each, CONTEXT, count, count if count <= 16 else 1) for each in (model, baseline)]
    turns = ([seconds(each) for each in passes] for _ in range(repeats if count <= 16 else 1))
    own, other = map(statistics.median, zip(*turns, strict=True))
    return f"{own * 1e3:.0f} ms, {other / own:.2f}x"


def measure(root: Path, arguments: Any) -> list[list[str]]:
    counts, rows = arguments.tokens, []
    baseline, sizes = load(write("bfloat16", root / "bfloat16"), max(counts))
    for kind in ("bfloat16", *arguments.formats):
        with tempfile.TemporaryDirectory() as scratch:
            model = baseline
            if kind != "bfloat16":
                model, sizes = load(write(kind, Path(arguments.keep or scratch, kind)), max(counts))
            rows.append([kind, *sizes, *(compare(model, baseline, count, arguments.repeats) for count in counts)])
            print(*rows[-1], sep="; ", file=sys.stderr)
    return rows


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=[*formats.FORMATS, *GGUF_TYPES], default=DEFAULT_FORMATS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 5, 64], help="in a pass")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the checkpoints, of 1 to 2.5 GB each")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure(arguments.keep or Path(scratch), arguments)
    print(table(("format", "file MB", "resident / file", *(f"{count} tokens" for count in arguments.tokens)), rows))


if __name__ == "__main__":
    main()
