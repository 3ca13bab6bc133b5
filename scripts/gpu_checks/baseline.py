"""Measures decoding in transformers, with a static cache and torch.compile."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

from gpu_checks import checkpoints
from gpu_checks.options import Options
from gpu_checks.report import Recorder
from minedraft.errors import MineDraftError

_WARM_UP_STEPS, _TIMED_STEPS = 8, 32


def run(options: Options, recorder: Recorder) -> None:
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.target(options), dtype=torch.bfloat16)
    model = loaded.to(options.device)
    for name, requests in (("one request", 1), ("full batch", options.sizes.batch)):
        with recorder.attempt(name):
            recorder.figures(name, requests=requests, ms_per_step=_seconds_per_step(model, requests, options) * 1e3)


def _seconds_per_step(model: Any, requests: int, options: Options) -> float:
    """Greedy and in this process, so transformers pays for no sampling and no server."""
    # On a CPU only the tracing is rehearsed. Generating C++ would take minutes.
    rehearsed: dict[str, Any] = {"backend": "eager", "mode": None} if options.rehearsal else {}
    compile_config = transformers.CompileConfig(dynamic=False, **rehearsed)
    compile_config._compile_all_devices = True
    times: list[float] = []

    def note_time(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())  # `generate` waits for the device in every step
        return scores

    steps, graphs_before = _WARM_UP_STEPS + _TIMED_STEPS, counters["stats"]["unique_graphs"]
    prompts = torch.randint(256, (requests, options.sizes.context - steps // 2), device=options.device)
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        min_new_tokens=steps,
        max_new_tokens=steps,
        cache_implementation="static",
        compile_config=compile_config,
        logits_processor=transformers.LogitsProcessorList([note_time]),
    )
    if counters["stats"]["unique_graphs"] == graphs_before:
        raise MineDraftError("transformers did not compile the model.")
    return statistics.median(later - earlier for earlier, later in pairwise(times[_WARM_UP_STEPS:]))
