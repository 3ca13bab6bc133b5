"""What `minedraft bench --json` stores. A later release must still read it: add fields only with defaults."""

import codecs
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from minedraft.bench.workload import Case, Workload
from minedraft.errors import MineDraftError
from minedraft.scheduling.costs import CostProfile

FORMAT_VERSION = 1


class Run(msgspec.Struct, kw_only=True):
    """Times are in seconds. A peer has only the first block."""

    seconds: float
    requests: int
    prompt_tokens: int
    output_tokens: int
    latencies: list[float]
    first_token_times: list[float]
    token_times: list[float]  # for each request: after its first token, by token

    verifier_busy: float | None = None  # share of the run
    drafter_busy: float | None = None
    verifications: int = 0  # with at least one draft
    draft_tokens: int = 0
    accepted_by_position: list[int] = []
    steps: dict[str, int] = {}  # by mode
    orchestrator_seconds_per_step: float | None = None
    step_over_slower_worker: float | None = None  # median, of overlapped steps without prefill
    peak_memory: dict[str, int] = {}  # bytes, by process

    @property
    def throughput(self) -> float:
        return self.output_tokens / self.seconds


class CaseResult(msgspec.Struct):
    case: Case
    runs: list[Run]

    def median(self, figure: Callable[[Run], float | None]) -> float | None:
        values = [value for run in self.runs if (value := figure(run)) is not None]
        return statistics.median(values) if values else None

    @property
    def throughput(self) -> float:
        return statistics.median(run.throughput for run in self.runs)


class WorkerProfile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    costs: CostProfile
    name: str = ""
    device: str = ""
    kernels: str = ""
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0


class Profile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """What `minedraft plan` needs to know of a pair of models."""

    verifier: WorkerProfile
    drafter: WorkerProfile | None = None
    acceptance: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7  # of a draft whose predecessors passed


class Results(msgspec.Struct, kw_only=True):
    format_version: int
    machine: str
    workload: Workload
    profile: Profile
    cases: list[CaseResult]


def read_stored(path: Path) -> Results | Profile:
    """Benchmark results, or a profile written by hand."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        document = msgspec.json.decode(text, type=dict)
        if "format_version" not in document:
            return msgspec.convert(document, Profile, strict=False)
        if document["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format {document['format_version']}, and this release reads format {FORMAT_VERSION}"
            )
        return msgspec.convert(document, Results)
    except OSError as error:
        raise MineDraftError(f"Cannot read '{path}': {error.strerror}.") from None
    except ValueError as error:
        raise MineDraftError(f"'{path}' is neither benchmark results nor a cost profile: {error}") from None
