"""The parts that run tests. This module is also a pytest plugin in the processes that run them."""

import os
import sys
from collections import Counter

import pytest

from gpu_checks import ROOT
from gpu_checks.options import Options
from gpu_checks.report import Recorder
from minedraft.machine import allowed_cores

KERNELS = ["tests/gpu/test_gpu_kernels.py", "tests/gpu/test_sampling_kernels.py", "tests/gpu/test_expert_kernels.py"]
KERNELS += ["tests/gpu/test_lora_kernels.py", "tests/gpu/test_weight_only_kernel.py"]
BITS = ["tests/gpu/test_batch_invariance.py"]
RANKS = ["tests/engine/test_all_reduce.py", "tests/engine/test_ranks.py"]
_RELOAD = "tests/server/test_operations.py::test_streams_continue_with_the_same_tokens_after_a_worker_is_lost"
# All but the first name no device, so their servers take a GPU if there is one.
SERVER = [
    "tests/gpu/test_gpu_server.py",
    "tests/server/test_protocols.py::test_generate_and_generate_stream_give_the_targets_output",
    "tests/server/test_protocols.py::test_oneshot_serves_unary_calls",
    "tests/server/test_protocols.py::test_a_client_that_disconnects_stops_its_generation",
    f"{_RELOAD}[drafter-killed]",
    f"{_RELOAD}[verifier-killed]",
    "tests/server/test_operations.py::test_sigterm_lets_streams_finish_within_the_grace_period_and_leaves_nothing",
]


def kernels(options: Options, recorder: Recorder) -> None:
    _run([*KERNELS, *_on_device(options)], recorder, cores_each=2)


def bits(options: Options, recorder: Recorder) -> None:
    _run([*BITS, *_on_device(options)], recorder, cores_each=2)


def engine(options: Options, recorder: Recorder) -> None:
    """Runs the GPU tests that no other part names."""
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/gpu/test_*.py")} - {*KERNELS, *BITS, *SERVER}
    others = (path for path in ROOT.glob("tests/engine/test_*.py") if "mark.gpu" in path.read_text("utf-8"))
    files |= {str(path.relative_to(ROOT)) for path in others} - {*RANKS}
    _run([*sorted(files), *_on_device(options)], recorder, cores_each=2)


def server(options: Options, recorder: Recorder) -> None:
    if options.tritonserver:
        os.environ["TRITONSERVER"] = options.tritonserver
    _run(SERVER, recorder, cores_each=3, distribution="loadgroup")  # tests that share a server stay together


def ranks(options: Options, recorder: Recorder) -> None:
    _run([*RANKS, *_on_device(options)], recorder, cores_each=len(allowed_cores()))


def _on_device(options: Options) -> list[str]:
    """A rehearsal runs the same tests' CPU cases."""
    return ["-m", "not gpu" if options.rehearsal else "gpu"]


class _Outcomes:
    """A pytest plugin that records each result as it arrives."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.counts = Counter(passed=0, failed=0, skipped=0)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed and report.nodeid in self._recorder.result.errors:
            return  # its worker ended after the failure, and the first report has the cause
        if report.failed:
            self._recorder.error(report.nodeid, report.longreprtext)
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            self._recorder.figures("tests", **self.counts)

    pytest_collectreport = pytest_runtest_logreport


def _run(arguments: list[str], recorder: Recorder, cores_each: int, distribution: str = "load") -> None:
    """With `loadgroup`, pytest runs a test that ended its worker again, until no restart is left."""
    outcomes, processes = _Outcomes(recorder), len(allowed_cores()) // cores_each
    parallel = ["-n", str(processes), "--dist", distribution, "--max-worker-restart", "50"] if processes > 1 else []
    flags = ["-q", "-rs", "--tb=short", "--all", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*flags, *parallel, "-p", __name__, *arguments], [outcomes])
    if not outcomes.counts["failed"] and (status or not outcomes.counts["passed"]):
        recorder.error("pytest", f"It ended with status {int(status)}, after {outcomes.counts['passed']} tests passed.")


def pytest_runtest_logfinish() -> None:
    """Ends a worker whose CUDA context is broken, where every later test would fail too. pytest starts another."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
