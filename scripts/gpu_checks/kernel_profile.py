"""Lists the kernels that take most of the target's forward pass, to explain a target that is missed."""

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from gpu_checks import checkpoints
from gpu_checks.options import Options
from gpu_checks.report import Recorder
from gpu_checks.speed import EAGLE_K
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.loader import load_model
from minedraft.runtime.model_runner import ModelRunner
from minedraft.settings import WorkerSettings

_TOP_KERNELS = 8


def run(options: Options, recorder: Recorder) -> None:
    sizes = options.sizes
    model = load_model(WorkerSettings(model=checkpoints.target(options), device=options.device))
    blocks_each = -(-sizes.context // model.info.block_size)
    passes = {
        "one request": (1, 1),
        f"one request with {EAGLE_K} drafts": (1, EAGLE_K + 1),
        "full batch": (sizes.batch, 1),
        "prefill": (1 if options.rehearsal else 2, sizes.context),
    }
    for name, (sequences, new_tokens) in passes.items():
        tables = torch.arange(sequences * blocks_each).view(sequences, -1).tolist()
        num_logits = 1 if name == "prefill" else new_tokens
        spans = [SequenceSpan(sizes.context - new_tokens, sizes.context, table, num_logits) for table in tables]
        with recorder.attempt(name):
            kernels = _profile(model, spans)
            recorder.figures(name, ms=sum(ms for ms, _, _ in kernels), launches=sum(count for _, count, _ in kernels))
            for rank, (ms, count, kernel) in enumerate(kernels[:_TOP_KERNELS], 1):
                recorder.figures(f"{name}, {rank}: {kernel[:60]}", ms=ms, launches=count)


@torch.inference_mode()
def _profile(model: ModelRunner, spans: list[SequenceSpan]) -> list[tuple[float, int, str]]:
    """Each kernel's milliseconds, launches and name in one pass, slowest first. On a CPU, each torch operator's."""
    on_gpu = model.device.type == "cuda"
    with model.on_compute_stream():
        tokens = torch.randint(256, (sum(span.end - span.start for span in spans),), device=model.device)
        for _ in range(2):  # the first compiles kernels
            with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as trace:
                model.run(tokens, spans)
                model.wait(model.record_event())
    events = [each for each in trace.key_averages() if (each.device_type == DeviceType.CUDA) == on_gpu]
    times = (each.self_device_time_total if on_gpu else each.self_cpu_time_total for each in events)
    return sorted(((time / 1e3, each.count, each.key) for time, each in zip(times, events, strict=True)), reverse=True)
