"""The metric families, and the in-memory values that the engine writes and another thread publishes."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Literal

_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560
)  # fmt: skip
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_PASS_TOKENS = (1, *(2**power for power in range(3, 15)))
_WORKERS = ("verifier", "drafter")


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # of the label, published from the start
    buckets: tuple[float, ...] = ()


FAMILIES: list[Family] = []


def _family(family: Family) -> Family:
    FAMILIES.append(family)
    return family


def _counter(name: str, description: str, label: str = "", values: tuple[str, ...] = ("",)) -> Family:
    return _family(Family(name, "counter", description, label, values))


def _gauge(name: str, description: str, label: str = "", values: tuple[str, ...] = ("",)) -> Family:
    return _family(Family(name, "gauge", description, label, values))


def _histogram(name: str, description: str, buckets: tuple[float, ...]) -> Family:
    return _family(Family(name, "histogram", description, buckets=buckets))


RUNNING = _gauge("vllm:num_requests_running", "Sequences in the two batches.")
WAITING = _gauge("vllm:num_requests_waiting", "Sequences waiting to be scheduled.")
KV_USAGE = _gauge("vllm:kv_cache_usage_perc", "Share of the verifier's KV cache in use, from 0 to 1.")
OLD_KV_USAGE = _gauge("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.")
CACHE_CONFIG = _gauge("vllm:cache_config_info", "Always 1; its labels describe the verifier's KV cache.")
PROMPT_TOKENS = _counter("vllm:prompt_tokens_total", "Prompt tokens, cached ones included.")
GENERATION_TOKENS = _counter("vllm:generation_tokens_total", "Output tokens.")
PREEMPTIONS = _counter("vllm:num_preemptions_total", "Sequences that gave up their blocks, to be recomputed.")
CACHE_QUERIES = _counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the verifier's prefix cache.")
CACHE_HITS = _counter("vllm:prefix_cache_hits_total", "Prompt tokens found there.")
DRAFTS = _counter("vllm:spec_decode_num_drafts_total", "Verifications of a sequence with at least one draft.")
DRAFT_TOKENS = _counter("vllm:spec_decode_num_draft_tokens_total", "Drafts sent to verification.")
ACCEPTED = _counter("vllm:spec_decode_num_accepted_tokens_total", "Drafts accepted.")
ACCEPTED_AT = _counter(
    "vllm:spec_decode_num_accepted_tokens_per_pos_total", "Drafts accepted, by position.", "position", ("0",)
)
FIRST_TOKEN = _histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN)
INTER_TOKEN = _histogram("vllm:inter_token_latency_seconds", "Between a sequence's outputs, of any length.", _PER_TOKEN)
OLD_INTER_TOKEN = _histogram(
    "vllm:time_per_output_token_seconds", "That time divided by the output's tokens.", _PER_TOKEN
)
TOKEN_TIME = _histogram(
    "vllm:request_time_per_output_token_seconds", "Decode time over tokens, by request.", _PER_TOKEN
)
LATENCY = _histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.", _PER_REQUEST)
QUEUE_TIME = _histogram("vllm:request_queue_time_seconds", "From arrival to the first pass.", _PER_REQUEST)
PREFILL_TIME = _histogram("vllm:request_prefill_time_seconds", "From the first pass to the first token.", _PER_REQUEST)
DECODE_TIME = _histogram("vllm:request_decode_time_seconds", "From the first token to the last.", _PER_REQUEST)
INFERENCE_TIME = _histogram(
    "vllm:request_inference_time_seconds", "From the first pass to the last token.", _PER_REQUEST
)
REQUEST_PROMPT = _histogram("vllm:request_prompt_tokens", "Prompt tokens, by request.", _TOKENS)
REQUEST_OUTPUT = _histogram("vllm:request_generation_tokens", "Output tokens, by request.", _TOKENS)
REQUEST_LONGEST = _histogram("vllm:request_max_num_generation_tokens", "Tokens of a request's longest choice.", _TOKENS)
REQUEST_MAX_TOKENS = _histogram("vllm:request_params_max_tokens", "max_tokens, by request.", _TOKENS)
REQUEST_N = _histogram("vllm:request_params_n", "n, by request.", (1, 2, 5, 10, 20))
PASS_TOKENS = _histogram("vllm:iteration_tokens_total", "Tokens in a pass of the verifier.", _PASS_TOKENS)
BUSY = _counter("minedraft:worker_busy_seconds_total", "Time that a worker spent computing.", "worker", _WORKERS)
COMPUTED = _counter("minedraft:computed_tokens_total", "Tokens that a worker has computed.", "worker", _WORKERS)
FAILURES = _counter("minedraft:worker_failures_total", "Calls that failed.", "worker", _WORKERS)
LOOP_TIME = _counter("minedraft:orchestrator_seconds_total", "Time in the loop outside the workers' calls.")
STEPS = _counter(
    "minedraft:steps_total", "Verifier passes submitted, by mode.", "mode", ("plain", "sequential", "parallel", "ahead")
)
DRAFTS_MADE = _counter("minedraft:drafted_tokens_total", "Drafts made, whether verified or not.")
SIBLINGS = _counter("minedraft:verified_siblings_total", "Further tokens verified at the positions of drafts.")
SIBLINGS_ACCEPTED = _counter("minedraft:accepted_siblings_total", "Siblings that replaced a rejected draft.")
BATCH_SIZE = _gauge("minedraft:batch_size", "Sequences in each of the two batches.", "batch", ("0", "1"))
BLOCKS = _gauge("minedraft:kv_blocks", "Blocks in a worker's KV cache.", "worker", _WORKERS)
BLOCKS_USED = _gauge("minedraft:kv_blocks_used", "Blocks that sequences hold.", "worker", _WORKERS)
BLOCKS_CACHED = _gauge("minedraft:kv_blocks_cached", "Unused blocks in the prefix cache.", "worker", _WORKERS)
DRAFT_LIMIT = _gauge("minedraft:num_speculative_tokens", "The most drafts for a sequence under the present plan.")
REJECTIONS = _counter(
    "minedraft:requests_rejected_total",
    "Requests that were refused.",
    "reason",
    ("invalid", "queue_full", "unavailable"),
)
ERRORS = _counter(
    "minedraft:request_errors_total", "Requests that failed, other than by a deadline or their client's leaving."
)
TIMEOUTS = _counter("minedraft:request_timeouts_total", "Requests that passed their deadline.")
RELOADS = _counter("minedraft:worker_reloads_total", "Times that a lost worker came back.", "worker", _WORKERS)
WITHOUT_DRAFTER = _gauge("minedraft:drafter_down", "1 while there is a drafter that cannot be used.")
READY = _gauge("minedraft:ready", "1 while requests are admitted and the verifier is up.")
BROKEN = _gauge("minedraft:needs_restart", "1 if the server cannot generate, and will not recover by itself.")
HEARTBEATS = _counter("minedraft:heartbeats_total", "Updates of these metrics. If it stops, the others are stale.")
# Published last, so that once a request is counted here, its other metrics are visible too.
FINISHED = _counter("vllm:request_success_total", "Choices that ended.", "finished_reason", ("stop", "length", "abort"))

Series = tuple[Family, str]

MAX_SAMPLES = 64  # of one histogram in one update


class Metrics:
    """Holds the current values, without a lock.

    One thread writes each series. The publisher copies `values` and pops `observations`, which the GIL makes safe.
    """

    def __init__(self) -> None:
        self.values: defaultdict[Series, float] = defaultdict(float)
        # If the publisher falls behind, old observations are dropped rather than held.
        self.observations: deque[tuple[Family, float, int]] = deque(maxlen=20_000)

    def add(self, family: Family, amount: float = 1, label: str = "") -> None:
        self.values[family, label] += amount

    def set(self, family: Family, value: float, label: str = "") -> None:
        self.values[family, label] = value

    def observe(self, family: Family, value: float, count: int = 1) -> None:
        """Adds `count` observations of `value` to a histogram."""
        self.observations.append((family, value, count))

    def take_observations(self) -> list[tuple[Family, float]]:
        """Removes and returns the observations so far. Call it four times a second.

        Triton takes one observation for each round trip. So the histograms that are observed for every token or pass
        are thinned to a uniform random sample, once they exceed `MAX_SAMPLES`.
        """
        taken: list[tuple[Family, float]] = []
        frequent: dict[Family, list[tuple[float, int]]] = {INTER_TOKEN: [], OLD_INTER_TOKEN: [], PASS_TOKENS: []}
        for _ in range(len(self.observations)):
            family, value, count = self.observations.popleft()
            if family in frequent:
                frequent[family].append((value, count))
            else:
                taken += [(family, value)] * count
        for family, entries in frequent.items():
            values, counts = [value for value, _ in entries], [count for _, count in entries]
            if total := sum(counts):
                taken += [(family, value) for value in random.sample(values, min(total, MAX_SAMPLES), counts=counts)]
        return taken

    def get(self, family: Family, label: str = "") -> float:
        return self.values.get((family, label), 0.0)
