"""Measures `parallel` against `sequential`, `plain` and any peers, with the draft model on a GPU of its own."""

import contextlib
from collections.abc import Iterator

import numpy as np

from gpu_checks import checkpoints
from gpu_checks.load import Run, Served, serving
from gpu_checks.options import Options
from gpu_checks.report import Recorder
from minedraft.bench.workload import Case
from minedraft.gateway.app import Gateway
from minedraft.gateway.server import running_gateway
from minedraft.launch.addresses import listen

_K = 4
_MODES = ("sequential", "parallel", "plain")
_LOADS = (0.5, 0.8)  # the default arrival rates, as shares of what `sequential` completes with a full batch


def run(options: Options, recorder: Recorder) -> None:
    draft_device = "cuda:1" if options.gpus > 1 else options.device
    drafter = "--draft-model", checkpoints.draft_model(options), "--draft-device", draft_device, "-k", str(_K)
    flags = *drafter, "--mode", "parallel", "--no-enable-prefix-caching"
    full_batch = Case("", concurrency=options.sizes.batch)
    with (
        recorder.attempt("device transport"),
        serving(options, recorder, *flags) as served,
        _peers(options, served) as peers,
    ):
        engines = dict.fromkeys(_MODES) | peers
        runs = _compare(served, engines, full_batch, options, recorder)
        capacity = len(runs["sequential"].timings) / runs["sequential"].seconds
        for rate in options.request_rates or [float(f"{share * capacity:.2g}") for share in _LOADS]:
            _compare(served, engines, Case("", request_rate=rate), options, recorder)
    with recorder.attempt("host transport"), serving(options, recorder, *flags, "--transport", "host") as served:
        _compare(served, dict.fromkeys(_MODES[:2]), full_batch, options, recorder, ", host transport")


def _compare(
    served: Served, engines: dict[str, str | None], load: Case, options: Options, recorder: Recorder, suffix: str = ""
) -> dict[str, Run]:
    """Sends the same prompts at the same times to each mode, and to each peer's URL."""
    sizes, runs = options.sizes, {}
    prompt_tokens, output_tokens = sizes.context // 4, sizes.output_tokens // 3
    prompts = served.new_prompts(sizes.arrivals, prompt_tokens)
    for engine, url in engines.items():
        name = f"{engine}, {load.load} {'arriving' if load.request_rate else 'at once'}{suffix}"
        with recorder.attempt(name):
            served.run(Case(engine, _K, concurrency=2), served.new_prompts(2, prompt_tokens), 8, url)  # to warm up
            case = Case(engine, _K, load.concurrency, load.request_rate)
            run = runs[engine] = served.run(case, prompts, output_tokens, url)
            first_token = [each.first_token - each.sent for each in run.timings]
            per_token = [(each.last_token - each.first_token) / (each.tokens - 1) for each in run.timings]
            recorder.figures(
                name,
                tokens_per_second=len(prompts) * output_tokens / run.seconds,
                median_first_token_ms=float(np.median(first_token)) * 1e3,
                p99_first_token_ms=float(np.percentile(first_token, 99)) * 1e3,
                median_ms_per_token=float(np.median(per_token)) * 1e3,
                p99_inter_token_ms=float(np.percentile(run.gaps or [0], 99)) * 1e3,
                acceptance=run.first_drafts_accepted / max(1, run.rounds),
            )
    return runs


@contextlib.contextmanager
def _peers(options: Options, served: Served) -> Iterator[dict[str, str]]:
    """The peers' URLs by name. A rehearsal without any uses the server's own OpenAI API."""
    if options.peers or not options.rehearsal:
        yield {f"peer {name}": url for name, url in options.peers.items()}
        return
    with listen("127.0.0.1", 0, "openai") as listener, running_gateway(Gateway(served.url, None, None), listener, 1):
        yield {"own gateway": f"http://127.0.0.1:{listener.getsockname()[1]}"}
