#!/usr/bin/env python3
"""Measure the host's share of a step, through a real Triton server.

timers     Timers stand in for the models: 5 ms for a verifier pass, and 2 ms for a round of 3 drafts. Everything else
           is real. It reports how long the verifier is idle, and the CPU time of each part for each verifier pass.
penalties  A tiny random model with a real vocabulary runs for real, with and without penalties.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import numpy as np
import psutil
import tritonclient.grpc.aio as grpc
from host_timers import FIRST_TOKEN, NUM_TOKENS, VERIFY_SECONDS, pass_counters

from minedraft.bench.report import table
from minedraft.launch.http import read_url
from minedraft.settings import DEFAULT_DRAFT_MODEL
from minedraft_client import AsyncClient

ROOT = Path(__file__).resolve().parents[1]
MAX_MODEL_LEN = 8192
CASES = ((16, 100, True), (64, 4000, False), (64, 4000, True))  # rows, prompt tokens, streamed
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
# What runs in place of `minedraft serve`: the same, with host_timers.py imported into three of the models.
SERVE = '''
import sys
from minedraft.cli.main import main
from minedraft.launch import server

scripts, folder, timers, *arguments = sys.argv[1:]
MODEL = """
import sys
sys.path.append({scripts!r})
import host_timers

class TritonPythonModel(TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        host_timers.watch(self, "{name}", {folder!r})
        if "{name}" != "orchestrator":
            host_timers.instrument_{name}(self._worker, {folder!r}, {timers})
"""

def write_repository(deployment, repository, write=server.write_repository, **options):
    write(deployment, repository, **options)
    for name in ("orchestrator", "verifier", "drafter")[: 3 if deployment.drafter else 2]:
        with open(repository / name / "1" / "model.py", "a") as file:
            file.write(MODEL.format(name=name, scripts=scripts, folder=folder, timers=timers))

server.write_repository = write_repository
sys.exit(main(arguments))
'''


@dataclass(frozen=True)
class Server:
    folder: str
    grpc: str

    def cpu_seconds(self) -> dict[str, float]:
        """Returns the CPU time so far of each part of the server."""

        def of_threads(pid: int) -> dict[int, float]:
            tasks = Path(f"/proc/{pid}/task").iterdir()
            return {int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks}

        models = {path.stem: json.loads(path.read_text()) for path in Path(self.folder).glob("*.json")}
        orchestrator, workers = models.pop("orchestrator"), models.values()
        threads = of_threads(orchestrator["pid"])
        names = orchestrator["threads"]
        engine = sum(threads[names[name]] for name in names if name.startswith(("minedraft-loop", "minedraft-draft")))
        return {
            "engine": engine,
            "workers": sum(sum(of_threads(worker["pid"]).values()) for worker in workers),
            "tritonserver": sum(of_threads(psutil.Process(orchestrator["pid"]).ppid()).values()),
            "sending and metrics": sum(threads.values()) - engine,
        }


def write_model(folder: str, real_vocabulary: bool) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

    if real_vocabulary:
        tokenizer = AutoTokenizer.from_pretrained(DEFAULT_DRAFT_MODEL)
    else:  # one token for each byte: on a GPU, the arithmetic over a large vocabulary is not the host's
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    set_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=MAX_MODEL_LEN, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def serving(checkout: Path, model: str, mode: str, timers: bool) -> Iterator[Server]:
    """Runs the server of a checkout, on loopback."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        http, grpc_port, metrics = (each.getsockname()[1] for each in sockets)
    flags = (
        f"--mode {mode} -k 3 --http-port {http} --grpc-port {grpc_port} --metrics-port {metrics} "
        "--max-num-batched-tokens 4096 --num-kv-blocks 32768 --draft-dtype float32"
    )
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        pass_counters(folder)
        arguments = [ROOT / "scripts", folder, timers, "serve", "--model", model, "--draft-model", model]
        process = subprocess.Popen(
            [sys.executable, "-c", SERVE, *map(str, arguments), *flags.split()],
            env={**os.environ, "PYTHONPATH": f"{checkout / 'python_backends'}:{checkout / 'client'}"},
            stderr=log,
            stdout=log,
        )
        try:
            while not _is_ready(metrics):
                if process.poll() is not None:
                    raise SystemExit(f"The server of {checkout} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.5)
            yield Server(folder, f"grpc://127.0.0.1:{grpc_port}")
        finally:
            process.terminate()
            process.wait()


def _is_ready(metrics_port: int) -> bool:
    with contextlib.suppress(OSError):
        lines = read_url(f"http://127.0.0.1:{metrics_port}/metrics").splitlines()
        return any(line.startswith("minedraft:ready") and line.endswith(" 1") for line in lines)
    return False


async def _generate_unstreamed(client: Any, prompt: list[int], options: dict[str, Any]) -> None:
    """Sends `stream` false, which `AsyncClient` never does."""
    ids, parameters = (
        grpc.InferInput("input_ids", [len(prompt)], "INT32"),
        grpc.InferInput("sampling_parameters", [1], "BYTES"),
    )
    ids.set_data_from_numpy(np.array(prompt, np.int32))
    parameters.set_data_from_numpy(np.array([json.dumps(options)], object))

    async def requests() -> AsyncIterator[dict[str, Any]]:
        yield {"model_name": "orchestrator", "inputs": [ids, parameters]}

    responses = client.stream_infer(requests())
    try:
        async for _, error in responses:
            if error:
                raise error
    finally:
        responses.cancel()


async def measure(
    server: Server, prompts: list[list[int]], stream: bool, seconds: float, **options: Any
) -> dict[str, float]:
    """Returns, for steady decoding, the wall time and each part's CPU time in milliseconds for each verifier pass."""
    counters, switch = pass_counters(server.folder), Path(server.folder, "no-histograms")
    # Without streaming and histograms, all that is left of tritonserver's time is BLS.
    switch.unlink(missing_ok=True) if stream else switch.touch()
    options |= {"max_tokens": MAX_MODEL_LEN - len(prompts[0]), "ignore_eos": True, "temperature": 0}
    async with (
        AsyncClient(server.grpc) as client,
        grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as raw_client,
    ):

        async def run(prompt: list[int]) -> None:
            if not stream:
                await _generate_unstreamed(raw_client, prompt, options)
                return
            async with client.stream(prompt, **options) as chunks:
                async for _ in chunks:
                    pass

        passes, prefills = counters
        tasks = [asyncio.create_task(run(prompt)) for prompt in prompts]
        # Wait for prefill to begin, and then for half a second of passes without any.
        first_prefills, settled = prefills, False
        while not settled and not any(task.done() for task in tasks):
            await asyncio.sleep(0.5)
            settled = first_prefills < counters[1] == prefills and counters[0] > passes
            passes, prefills = counters
        started, before = time.monotonic(), server.cpu_seconds()
        await asyncio.sleep(seconds)
        elapsed, num_passes, after = time.monotonic() - started, counters[0] - passes, server.cpu_seconds()
        for task in tasks:
            if task.done():
                task.result()
                raise SystemExit("A request ended during the measurement. Lower --seconds.")
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    while psutil.cpu_percent(0.5) > 25:  # until the server has dropped the requests and published its metrics
        pass
    times = {"step": elapsed} | {name: after[name] - before[name] for name in after}
    return {name: 1000 * value / num_passes for name, value in times.items()}


def make_prompts(count: int, length: int, ids: range) -> list[list[int]]:
    return [random.Random(index).choices(ids, k=length) for index in range(count)]


def run_timers(model: str, checkouts: dict[str, Path], flags: argparse.Namespace) -> None:
    parts = ("engine", "workers", "tritonserver", "sending and metrics")
    rows = []
    for mode in flags.modes:
        runs = defaultdict(list)
        with contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(serving(path, model, mode, True)) for name, path in checkouts.items()}
            for _ in range(flags.repeats):
                for count, length, stream in CASES:
                    prompts = make_prompts(count, length, range(FIRST_TOKEN, FIRST_TOKEN + NUM_TOKENS))
                    for name, server in servers.items():
                        runs[count, length, stream, name].append(
                            asyncio.run(measure(server, prompts, stream, flags.seconds))
                        )
        for (count, length, stream, name), results in runs.items():
            step, *cpu = (statistics.median(result[key] for result in results) for key in ("step", *parts))
            idle = sorted(100 - 1e5 * VERIFY_SECONDS / result["step"] for result in results)
            case = [mode, f"{count} x {length}", "yes" if stream else "no", name, f"{step:.2f}"]
            rows.append(
                [
                    *case,
                    f"{statistics.median(idle):.1f} ({idle[0]:.1f}-{idle[-1]:.1f})",
                    *(f"{each:.2f}" for each in cpu),
                ]
            )
    print(table(("mode", "rows x tokens", "streamed", "code", "step ms", "verifier idle %", *parts), rows))


def run_penalties(model: str, checkouts: dict[str, Path], flags: argparse.Namespace) -> None:
    prompts, rows = make_prompts(64, 4000, range(100, 49_000)), []
    for mode in flags.modes:
        for name, path in checkouts.items():
            with serving(path, model, mode, False) as server:
                pairs = [
                    [
                        asyncio.run(measure(server, prompts, True, flags.seconds, **each))["step"]
                        for each in ({}, PENALTIES)
                    ]
                    for _ in range(flags.repeats)
                ]
            ratios = sorted(second / first for first, second in pairs)
            medians = (f"{statistics.median(times):.1f}" for times in zip(*pairs, strict=True))
            rows.append([mode, name, *medians, f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"])
    print(table(("mode", "code", "step ms", "with penalties", "ratio"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["timers", "penalties"])
    parser.add_argument("--against", type=Path, help="another checkout, such as a release, to measure in turns")
    parser.add_argument("--modes", nargs="+", default=["plain", "parallel"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    flags = parser.parse_args()
    checkouts = {"this": ROOT} | ({flags.against.name: flags.against.resolve()} if flags.against else {})
    with tempfile.TemporaryDirectory() as model:
        write_model(model, real_vocabulary=flags.part == "penalties")
        (run_timers if flags.part == "timers" else run_penalties)(model, checkouts, flags)


if __name__ == "__main__":
    main()
