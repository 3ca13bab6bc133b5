"""Measures decoding, prefill and speculation through the server, against the card's limits."""

import contextlib
import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator

import torch

from gpu_checks import checkpoints
from gpu_checks.limits import Card, ModelWork
from gpu_checks.load import Run, Served, serving
from gpu_checks.options import Options
from gpu_checks.report import Figures, Recorder
from minedraft.bench.workload import Case

EAGLE_K = 3


def targets(options: Options, recorder: Recorder) -> None:
    card = _measure_card(options, recorder)
    _plain(options, recorder, card)
    _eagle3(options, recorder)


def alternatives(options: Options, recorder: Recorder) -> None:
    """Repeats `targets` with the flags that may be faster than the defaults."""
    _plain(options, recorder, _measure_card(options, recorder), "--no-batch-invariant")
    _eagle3(options, recorder, "--transport", "host")


def tensor_parallel(options: Options, recorder: Recorder) -> None:
    card = _measure_card(options, recorder)
    devices = "cpu" if options.rehearsal else "cuda:0,1"
    _plain(options, recorder, Card(2 * card.bytes_per_second, 2 * card.flops), "--target-device", devices, "-tp", "2")


def eagle3_flags(options: Options) -> list[str]:
    """The flags for `sequential` with the EAGLE-3 head on the target's device."""
    head = "--draft-model", checkpoints.head(options), "--draft-device", options.device
    return ["--mode", "sequential", *head, "-k", str(EAGLE_K)]


def _measure_card(options: Options, recorder: Recorder) -> Card:
    card = Card.measure(options)
    torch.cuda.empty_cache()
    recorder.figures("card", terabytes_per_second=card.bytes_per_second / 1e12, cublas_teraflops=card.flops / 1e12)
    return card


def _plain(options: Options, recorder: Recorder, card: Card, *flags: str) -> None:
    sizes, work = options.sizes, ModelWork(checkpoints.target(options))
    with recorder.attempt("plain"), serving(options, recorder, "--mode", "plain", *flags) as served:
        for name, requests in (("plain, one request", 1), ("plain, full batch", sizes.batch)):
            with recorder.attempt(name), _sampling_utilization(options) as utilization:
                run = _decode(served, Case("plain", 0, requests), options)
                step = _seconds_per_token(run)
                least = work.decode_bytes(requests, sizes.context) / card.bytes_per_second
                figures = {"requests": requests, "ms_per_step": step * 1e3, "share_of_limit": least / step}
                recorder.figures(name, **figures, **_idle_shares(run, utilization), **_memory_used(options))
        with recorder.attempt("prefill"):
            count = sizes.batch // 2
            batches = (served.new_prompts(count, sizes.context) for _ in range(sizes.repeats))
            seconds = min(served.run(Case("plain", 0, count), prompts, 1).seconds for prompts in batches)
            flops = count * work.prefill_flops(sizes.context) / seconds
            rate = count * sizes.context / seconds
            recorder.figures(
                "prefill", tokens_per_second=rate, teraflops=flops / 1e12, share_of_limit=flops / card.flops
            )


def _eagle3(options: Options, recorder: Recorder, *flags: str) -> None:
    with recorder.attempt("EAGLE-3"), serving(options, recorder, *eagle3_flags(options), *flags) as served:
        for name, requests in (("EAGLE-3, one request", 1), ("EAGLE-3, full batch", options.sizes.batch)):
            with recorder.attempt(name):
                run = _decode(served, Case("sequential", EAGLE_K, requests), options)
                verified = [step for step in run.steps if step.verifier_tokens]
                drafted = [step for step in run.steps if step.drafter_tokens]
                recorder.figures(
                    name,
                    requests=requests,
                    ms_per_round=sum(each.last_token - each.first_token for each in run.timings) / run.rounds * 1e3,
                    verifier_ms=_median_ms(step.verifier_seconds for step in verified),
                    verify_call_ms=_median_ms(step.verify_returned - step.verify_called for step in verified),
                    drafter_ms=_median_ms(step.drafter_seconds for step in drafted),
                    draft_call_ms=_median_ms(step.draft_ended - step.draft_started for step in drafted),
                    ms_per_token=_seconds_per_token(run) * 1e3,
                    acceptance=run.first_drafts_accepted / run.rounds,
                    **_memory_used(options),
                )


def _decode(served: Served, case: Case, options: Options) -> Run:
    """The fastest of a few runs in which all requests decode together, because their prompts are already cached."""
    sizes = options.sizes
    prompts = served.new_prompts(case.concurrency, sizes.context - sizes.output_tokens // 2)
    served.run(case, prompts, 8)
    runs = [served.run(case, prompts, sizes.output_tokens) for _ in range(sizes.repeats)]
    return min(runs, key=_seconds_per_token)


def _median_ms(seconds: Iterable[float]) -> float:
    return statistics.median(seconds) * 1e3


def _seconds_per_token(run: Run) -> float:
    """As the median client sees it."""
    return statistics.median((each.last_token - each.first_token) / (each.tokens - 1) for each in run.timings)


def _idle_shares(run: Run, utilization: list[tuple[float, float]]) -> Figures:
    """The GPU's idle share from the end of prefill until the first request ends, in two independent ways."""
    passes = [step for step in run.steps if step.verifier_tokens]
    decoding = [step for step in passes if not step.verifier_prefill]
    most = max(step.verifier_tokens for step in decoding)
    full = [step for step in decoding if step.verifier_tokens == most]
    start, end = full[0].verifier_started, full[-1].verifier_started
    # CUDA events miss the gaps within a pass. nvidia-smi sees them, but each of its values covers up to a second.
    busy = sum(step.verifier_seconds for step in passes if start <= step.verifier_started < end)
    shares = {"idle_between_passes": max(0.0, 1 - busy / (end - start))}
    if samples := [share for moment, share in utilization if start + 1 < moment < end]:
        shares["idle_by_nvidia_smi"] = 1 - statistics.mean(samples)
    return shares


@contextlib.contextmanager
def _sampling_utilization(options: Options) -> Iterator[list[tuple[float, float]]]:
    """Yields a list that fills with (time, the share of the time that a kernel ran), if nvidia-smi is at hand."""
    samples: list[tuple[float, float]] = []
    if options.rehearsal or not shutil.which("nvidia-smi"):
        yield samples
        return
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    command = ["nvidia-smi", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def read() -> None:
            for line in process.stdout or ():
                if line.strip().isdigit():
                    samples.append((time.monotonic(), int(line) / 100))

        (reader := threading.Thread(target=read)).start()
        try:
            yield samples
        finally:
            process.kill()
            reader.join()


def _memory_used(options: Options) -> Figures:
    """To compare with --gpu-memory-utilization, which is 0.9."""
    free, total = (1, 1) if options.rehearsal else torch.cuda.mem_get_info(0)
    return {"gpu_memory_used": 1 - free / total}
