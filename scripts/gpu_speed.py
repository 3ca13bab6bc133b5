"""Times the GPU path on random weights of real sizes. Acceptance is synthetic, so no figure is a real model's."""

import argparse
import gc
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn import functional

from minedraft.bench.report import table
from minedraft.checkpoints.architecture import KvShape
from minedraft.drafters.loading import load_drafter
from minedraft.engine import metrics as names
from minedraft.engine.engine import Engine
from minedraft.engine.intake import Intake
from minedraft.engine.parameters import SamplingParameters
from minedraft.runtime.gpu.kernels import GpuKernels
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.loading import load_model
from minedraft.runtime.pages import allocate_pool
from minedraft.settings import EngineSettings, ModeName, WorkerSettings
from minedraft.workers.drafter import DrafterWorker
from minedraft.workers.verifier import VerifierWorker

# Layers, hidden and intermediate sizes, heads, KV heads and vocabulary: those of Qwen3, and one for trying this script.
SHAPES = {
    "tiny": (1, 64, 64, 2, 1, 512),
    "0.6B": (28, 1024, 3072, 16, 8, 151_936),
    "1.7B": (28, 2048, 6144, 16, 8, 151_936),
    "8B": (36, 4096, 12288, 32, 8, 151_936),
    "32B": (64, 5120, 25600, 64, 8, 151_936),
}
HEAD_DIM = 128
MODES: tuple[ModeName, ...] = ("plain", "sequential", "parallel", "ahead", "auto")
Workers = tuple[VerifierWorker, DrafterWorker]


def write_model(size: str, folder: Path, device: str) -> str:
    keys = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = transformers.Qwen3Config(**dict(zip(keys, SHAPES[size], strict=True)), head_dim=HEAD_DIM)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    backend = Tokenizer(
        models.BPE({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return str(folder)


def microseconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench

        return 1e3 * float(do_bench(run, return_mode="median"))
    started = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - started)


def compare_attention(size: str, device: torch.device) -> str:
    """torch gets its KV dense, as it needs it; gathering that from pages is not counted."""
    heads, kv_heads = SHAPES[size][3:5]
    cases = [(1, 1, 1024), (1, 6, 16384), (16, 6, 1024), (64, 1, 2048), (64, 6, 2048), (1, 2048, 2048)]
    rows, dtype = [], torch.bfloat16 if device.type == "cuda" else torch.float32
    for sequences, queries, context in cases if size != "tiny" else [(2, 3, 32)]:
        each = context // 16
        (pages,) = allocate_pool([KvShape(kv_heads, HEAD_DIM)], sequences * each, 16, dtype, device, keys_by_slot=True)
        pages.keys.normal_(), pages.values.normal_()
        tables = torch.randperm(sequences * each).view(sequences, each)
        layout = Layout.of([Span(context - queries, context, own, 0) for own in tables.tolist()], device)
        query = torch.randn(sequences * queries, heads, HEAD_DIM, dtype=dtype, device=device)
        keys, values = (
            part[tables].transpose(1, 2).flatten(2, 3) for part in (pages.keys.transpose(2, 3), pages.values)
        )
        mask = torch.ones(queries, context, dtype=torch.bool, device=device).tril(context - queries)
        ours = partial(GpuKernels().attend, pages, layout, query, HEAD_DIM**-0.5)
        theirs = partial(
            functional.scaled_dot_product_attention,
            query.unflatten(0, (sequences, -1)).transpose(1, 2),
            keys,
            values,
            mask if 1 < queries < context else None,
            is_causal=queries == context,
            enable_gqa=True,
        )
        torch.testing.assert_close(ours(), theirs().transpose(1, 2).flatten(0, 1), atol=0.03, rtol=0)
        own, stock = microseconds(ours, device), microseconds(theirs, device)
        rows.append([*map(str, (sequences, queries, context)), f"{own:.0f}", f"{stock:.0f}", f"{stock / own:.2f}"])
    return table(("sequences", "queries each", "context", "ours µs", "torch µs", "ratio"), rows)


def load_workers(folders: list[str], flags: argparse.Namespace, eager: bool) -> Workers:
    length, most = flags.prompt_tokens + flags.output_tokens + 16, max(flags.concurrency)
    verifier, drafter = (
        WorkerSettings(
            model=folder,
            device=device,
            enforce_eager=eager,
            max_model_len=length,
            num_kv_blocks=most * (length // 16 + 1),
            max_num_seqs=most,
            num_speculative_tokens=flags.k + 1,
        )
        for folder, device in zip(folders, (flags.target_device, flags.draft_device), strict=True)
    )
    return VerifierWorker(load_model(verifier)), DrafterWorker(load_drafter(drafter))


def generate(
    workers: Workers, flags: argparse.Namespace, mode: ModeName, k: int, requests: int, temperature: float
) -> tuple[float, float]:
    """Output tokens a second, and the share of rounds whose first draft passed."""
    engine = Engine(EngineSettings(mode=mode, num_speculative_tokens=k, max_num_seqs=requests), *workers)
    intake = Intake(engine.verifier_info, share_prefixes=False)
    for seed in range(requests):
        parameters = SamplingParameters(
            max_tokens=flags.output_tokens, ignore_eos=True, temperature=temperature, seed=seed
        )
        prompt = [(seed + 7 * index) % 256 for index in range(flags.prompt_tokens)]
        engine.add(intake.request("prompt", prompt, parameters, False, lambda *_: None))
    started, metric = time.perf_counter(), engine.recorder.metrics.get
    while not engine.scheduler.idle:
        engine.step()
    if metric(names.FAILURES, "verifier") or metric(names.FAILURES, "drafter"):
        raise SystemExit("A worker failed.")
    rate = metric(names.GENERATION_TOKENS) / (time.perf_counter() - started)
    return rate, metric(names.ACCEPTED_AT, "0") / max(1, metric(names.DRAFTS))


def find_temperature(workers: Workers, flags: argparse.Namespace) -> float:
    """Unrelated random models agree only through their shared noise, so the temperature sets the acceptance."""
    low, high = 0.01, 100.0
    for _ in range(8):
        middle = (low * high) ** 0.5
        accepted = generate(workers, flags, "sequential", 1, min(8, max(flags.concurrency)), middle)[1]
        low, high = (middle, high) if accepted < flags.acceptance else (low, middle)
    return float((low * high) ** 0.5)


def compare_modes(folders: list[str], flags: argparse.Namespace) -> tuple[str, float]:
    """The workers are threads of this process, so their Python does not overlap as it does in the server."""
    graphs, eager = load_workers(folders, flags, eager=False), load_workers(folders, flags, eager=True)
    temperature, rows = find_temperature(graphs, flags), []
    for requests in flags.concurrency:
        for mode in MODES:
            runs = [
                [generate(each, flags, mode, flags.k, requests, temperature) for each in (eager, graphs)]
                for _ in range(flags.repeats)
            ]
            slow, fast = (statistics.median(rate for rate, _ in own) for own in zip(*runs, strict=True))
            rows.append(
                [str(requests), mode, f"{runs[-1][1][1]:.2f}", f"{slow:.0f}", f"{fast:.0f}", f"{fast / slow:.2f}"]
            )
    for worker in (graphs[0], eager[0]):
        worker.close()
    return table(
        ("requests", "mode", "synthetic acceptance", "eager tokens/s", "graphs tokens/s", "ratio"), rows
    ), temperature


def compare_transports(folders: list[str], flags: argparse.Namespace, temperature: float) -> None:
    named = os.environ.get("TRITONSERVER")
    if not importlib.util.find_spec("tritonclient") or not (named or importlib.util.find_spec("pytriton")):
        print("Skipped: the inference server is not installed.")
        return
    options = {
        **{
            "model": folders[0],
            "draft-model": folders[1],
            "target-device": flags.target_device,
            "draft-device": flags.draft_device,
        },
        **{
            "modes": ",".join(MODES),
            "num-speculative-tokens": flags.k,
            "concurrency": ",".join(map(str, flags.concurrency)),
        },
        **{"output-tokens": flags.output_tokens, "temperature": temperature, "repeats": flags.repeats},
        **({"tritonserver": named} if named else {}),
    }
    for transport in ("device", "host"):
        print(f"\n### --transport {transport}\n", flush=True)
        command = [f"--{name}={value}" for name, value in {**options, "transport": transport}.items()]
        subprocess.run([sys.executable, "-m", "minedraft", "bench", *command], check=True)


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--target", choices=SHAPES, default="8B", help="it is loaded twice, with graphs and without")
    add("--drafter", choices=SHAPES, default="0.6B")
    add(
        "--target-device",
        default="cuda:0",
        help="one GPU; or cpu, with TRITON_INTERPRET=1 and tiny shapes, to try this script",
    )
    add("--draft-device", default=f"cuda:{min(1, max(0, torch.cuda.device_count() - 1))}")
    add("--acceptance", type=float, default=0.75, help="synthetic")
    add("-k", type=int, default=4)
    add("--concurrency", type=int, nargs="+", default=[1, 16, 64])
    add("--prompt-tokens", type=int, default=128)
    add("--output-tokens", type=int, default=64)
    add("--repeats", type=int, default=3)
    flags = parser.parse_args()
    device = torch.device(flags.target_device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no GPU.")
        torch.cuda.set_device(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(
        f"# {name}, torch {torch.__version__}: "
        f"random weights, {flags.drafter} drafting for {flags.target}, synthetic acceptance"
    )
    print(f"\n## Attention\n\n{compare_attention(flags.target, device)}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            write_model(size, Path(scratch, role), str(device))
            for role, size in (("target", flags.target), ("drafter", flags.drafter))
        ]
        torch.cuda.empty_cache()
        modes, temperature = compare_modes(folders, flags)
        print(f"\n## The engine, in one process\n\n{modes}\n\n## Through the server", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        compare_transports(folders, flags, temperature)


if __name__ == "__main__":
    main()
