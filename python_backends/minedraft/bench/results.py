"""The file format of `minedraft bench --json`. Old files must stay readable, so new fields need defaults."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from minedraft.bench.workload import Case, Workload
from minedraft.errors import MineDraftError
from minedraft.prompt_files.text import decode, parse_json, read_bytes
from minedraft.scheduling.planner.costs import CostProfile

FORMAT_VERSION = 1


class Run(msgspec.Struct, kw_only=True):
    """The measurements of one run of a case. Times are in seconds."""

    seconds: float
    requests: int
    prompt_tokens: int
    output_tokens: int
    latencies: list[float]
    first_token_times: list[float]
    token_times: list[float]  # each request's mean time per output token, after the first token

    # The fields below are measured inside the server, so a peer has none of them.
    verifier_busy: float | None = None  # the fraction of the run spent in calls
    drafter_busy: float | None = None
    verifications: int = 0  # counts sequences that were verified with at least one draft token
    draft_tokens: int = 0
    accepted_by_position: list[int] = []
    steps: dict[str, int] = {}  # by mode
    orchestrator_seconds_per_step: float | None = None
    # The median of a step's duration over its slower worker's time, for steps with both workers and no prefill.
    step_over_slower_worker: float | None = None
    peak_memory: dict[str, int] = {}  # bytes, by process

    @property
    def throughput(self) -> float:
        return self.output_tokens / self.seconds


class CaseResult(msgspec.Struct):
    case: Case
    runs: list[Run]

    def median(self, figure: Callable[[Run], float | None]) -> float | None:
        """The median of a figure over the runs that have it."""
        values = [value for run in self.runs if (value := figure(run)) is not None]
        return statistics.median(values) if values else None

    @property
    def throughput(self) -> float:
        return statistics.median(run.throughput for run in self.runs)


class WorkerProfile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """One model's measured costs and memory needs on one device."""

    costs: CostProfile
    name: str = ""
    device: str = ""
    kernels: str = ""
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0


class Profile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The costs of a target and its drafter, which `minedraft plan` simulates."""

    verifier: WorkerProfile
    drafter: WorkerProfile | None = None
    acceptance: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7  # given that the earlier drafts were accepted


class Results(msgspec.Struct, kw_only=True):
    format_version: int
    machine: str
    workload: Workload
    profile: Profile
    cases: list[CaseResult]


def read_stored(path: Path) -> Results | Profile:
    """Reads benchmark results, or a profile written by hand."""
    try:
        document = msgspec.convert(parse_json(decode(read_bytes(str(path)))), dict)
        if "format_version" not in document:
            return msgspec.convert(document, Profile, strict=False)
        if document["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format {document['format_version']}, and this release reads format {FORMAT_VERSION}"
            )
        return msgspec.convert(document, Results)
    except ValueError as error:
        raise MineDraftError(f"'{path}' is neither benchmark results nor a cost profile: {error}") from None
