#!/usr/bin/env python3
"""Check that a large request does not hold up other clients, and print the table in docs/operations.md.

For each list or string in a request, on Triton's routes and the gateway's, it sends the largest size that the limits
allow and ten times that, while another process streams through the gateway. It exits with 1 if a bound is broken.
The model is tiny and random, so that a step is short. Run it on an idle machine.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
import psutil
from request_size_cases import CONTEXT, GRPC, MAX_PROMPT_BYTES, SIZES, VOCAB_SIZE, Case, Json, all_cases
from tritonclient.grpc import service_pb2

from minedraft.bench.report import table

MAX_GAP_SECONDS = 0.25
MAX_REFUSAL_SECONDS = 0.5
MAX_MEMORY_MIB = 2048  # above the idle server's, over all of its processes


@dataclass(frozen=True)
class Result:
    case: Case
    scale: int
    status: int  # 400 for any error over gRPC
    answer: str
    seconds: float
    gap: float
    memory_mib: float

    @property
    def refusal_seconds(self) -> float:
        return 0 if self.status == 200 else self.seconds

    @property
    def problems(self) -> list[str]:
        checks = {
            "gap": self.gap >= MAX_GAP_SECONDS,
            "slow refusal": self.refusal_seconds >= MAX_REFUSAL_SECONDS,
            "memory": self.memory_mib >= MAX_MEMORY_MIB,
            "server error": self.status >= 500,
            "not refused": self.scale > 1 and self.status == 200,
        }
        return [name for name, failed in checks.items() if failed]


def save_tiny_model(folder: str) -> None:
    """Saves a random Llama, with a BPE tokenizer that is trained on this project's manual."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    backend = tokenizers.ByteLevelBPETokenizer()
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    backend.train(list(map(str, pages)), VOCAB_SIZE, show_progress=False, special_tokens=["<|end|>"])
    backend.save(f"{folder}/tokenizer.json")
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}assistant\n"
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{folder}/tokenizer.json", eos_token="<|end|>", chat_template=template
    ).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT, eos_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@contextlib.contextmanager
def serving(folder: str) -> Iterator[tuple[psutil.Process, list[str]]]:
    """Yields the `serve` process, and the addresses of Triton's HTTP, its gRPC and the gateway."""
    ports = [each for name in ("http", "grpc", "metrics", "openai") for each in (f"--{name}-port", "0")]
    flags = f"--mode plain --dtype float32 --num-kv-blocks 4096 --max-prompt-bytes {MAX_PROMPT_BYTES}".split()
    command = [sys.executable, "-m", "minedraft", "serve", "--model", folder, *flags, *ports]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout is not None
            if not (urls := re.findall(r"\w+://[\w.:]+\w", process.stdout.readline())):
                log.seek(0)
                raise SystemExit(f"The server did not start:\n{log.read()}")
            yield psutil.Process(process.pid), [urlsplit(urls[index]).netloc for index in (0, 1, 3)]
        finally:
            process.terminate()


def stream_forever(address: str, last_chunk: Any, longest_gap: Any) -> None:
    """Streams one answer after another. The wait for an answer's first token counts as a gap too."""
    body = {"prompt": "Hi", "max_tokens": CONTEXT - 8, "ignore_eos": True, "stream": True}
    connection = http.client.HTTPConnection(address)
    while True:
        connection.request("POST", "/v1/completions", json.dumps(body))
        for line in connection.getresponse():
            if b'"choices"' in line:
                now = time.monotonic()
                longest_gap.value = max(longest_gap.value, now - last_chunk.value)
                last_chunk.value = now


def post(address: str, path: str, body: Json) -> tuple[int, str, float]:
    """Returns the status, the answer and the time to it. The answer may come while the body is still being sent."""
    data = json.dumps(body).encode()

    def upload() -> None:
        with contextlib.suppress(OSError):
            sock.sendall(data)

    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        started = time.monotonic()
        connection.request("POST", path, headers={"Content-Length": str(len(data))})
        sock = connection.sock
        (thread := threading.Thread(target=upload)).start()
        response = connection.getresponse()
        answer, seconds = response.read(), time.monotonic() - started
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        thread.join()
    return response.status, answer[:200].decode(errors="replace"), seconds


def call_over_grpc(address: str, tensors: Json) -> tuple[int, str, float]:
    request = service_pb2.ModelInferRequest(model_name="orchestrator")
    for name, value in tensors.items():
        if isinstance(value, str):
            request.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(value.encode())
        else:
            request.inputs.add(name=name, datatype="INT32", shape=[len(value)]).contents.int_contents.extend(value)
    data = request.SerializeToString()
    with grpc.insecure_channel(address, [("grpc.max_send_message_length", -1)]) as channel:
        method = channel.unary_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        started = time.monotonic()
        (reply,) = method(data, timeout=120)
        error, seconds = (
            service_pb2.ModelStreamInferResponse.FromString(reply).error_message,
            time.monotonic() - started,
        )
    return (200 if not error else 400 if error.startswith("INVALID_ARG") else 500), error[:200], seconds


def peak_memory_mib(processes: list[psutil.Process]) -> float:
    """The sum of the processes' peak resident memory since the last call."""
    total = 0
    for process in processes:
        status = Path(f"/proc/{process.pid}/status").read_text()
        total += int(status.partition("VmHWM:")[2].split()[0])
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM; see proc(5)
    return total / 1024


def measure(cases: list[Case], server: psutil.Process, addresses: list[str]) -> Iterator[Result]:
    triton_http, triton_grpc, gateway = addresses
    context = multiprocessing.get_context("spawn")
    last_chunk, longest_gap = context.RawValue("d", 0), context.RawValue("d", 0)
    streamer = context.Process(target=stream_forever, args=(gateway, last_chunk, longest_gap), daemon=True)
    streamer.start()

    def wait_for_chunk() -> None:
        since = time.monotonic()
        while last_chunk.value < since:
            if not streamer.is_alive() or time.monotonic() > since + 30:
                raise SystemExit("The stream has stopped.")
            time.sleep(0.005)

    try:
        wait_for_chunk()
        processes = [server, *server.children(recursive=True)]
        peak_memory_mib(processes)
        idle_mib = peak_memory_mib(processes)
        for case, scale in itertools.product(cases, (1, 10)):
            body = case.body(SIZES[case.limit] * scale)
            wait_for_chunk()
            longest_gap.value = 0
            if case.route == GRPC:
                outcome = call_over_grpc(triton_grpc, body)
            else:
                outcome = post(triton_http if case.route.startswith("/v2") else gateway, case.route, body)
            wait_for_chunk()
            yield Result(case, scale, *outcome, longest_gap.value, peak_memory_mib(processes) - idle_mib)
    finally:
        streamer.terminate()


def summary(results: list[Result]) -> str:
    rows = []
    for route, group in itertools.groupby(results, lambda result: result.case.route):
        own = list(group)
        gap, refusal = max(own, key=lambda each: each.gap), max(own, key=lambda each: each.refusal_seconds)
        rows.append(
            [
                route if route == GRPC else f"`{route}`",
                str(len(own) // 2),
                f"{gap.gap:.2f} s ({gap.case.field})",
                f"{refusal.refusal_seconds:.2f} s ({refusal.case.field})",
                f"{max(each.memory_mib for each in own):.0f} MiB",
            ]
        )
    return table(["Route", "Cases", "Longest gap in the stream", "Slowest refusal", "Memory above idle"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "pattern", nargs="?", default="", help="run only the cases whose 'ROUTE FIELD' this regex finds"
    )
    pattern = parser.parse_args().pattern
    cases = [case for case in all_cases() if re.search(pattern, f"{case.route} {case.field}")]
    results = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        with serving(folder) as (server, addresses):
            for each in measure(cases, server, addresses):
                results.append(each)
                print(
                    f"{each.case.route} {each.case.field}, {SIZES[each.case.limit] * each.scale} ({each.case.limit}): "
                    f"{each.status} in {each.seconds:.2f} s, gap {each.gap:.2f} s, {each.memory_mib:.0f} MiB",
                    *([f"FAILED ({', '.join(each.problems)}): {each.answer!r}"] if each.problems else []),
                    file=sys.stderr,
                )
    print(summary(results))
    if failed := sum(bool(each.problems) for each in results):
        raise SystemExit(f"{failed} of {len(results)} requests broke a bound.")


if __name__ == "__main__":
    main()
