"""Tests and measures MineDraft on this machine's GPUs, and writes one JSON report."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from gpu_checks import bundle
from gpu_checks.options import Options
from gpu_checks.parts import PARTS, run_parts
from gpu_checks.report import Report, describe_machine
from gpu_checks.tables import format_report
from minedraft.checkpoints.hub import is_local
from minedraft.cli.common import list_of, positive_float
from minedraft.errors import MineDraftError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu_check",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<17}{part.summary}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="the parts to run (default: all that suit this machine)")
    add("--report", type=Path, default="gpu-report.json", metavar="FILE", help="other parts' results in it are kept")
    add("--rehearse", action="store_true", help="run every part on the CPU, with tiny models")
    add("--tritonserver", metavar="PATH", help="a tritonserver binary to test instead of the bundled one")
    add("--peer", action="append", default=[], metavar="[NAME=]URL", help="an OpenAI-compatible server to compare with")
    add("--request-rate", type=list_of(positive_float), default=[], metavar="RATES", help="Poisson arrivals a second")
    add = parser.add_argument_group("models (default: random weights in the shapes of Qwen3-8B and 0.6B)").add_argument
    add("--model", help="a target of the Llama architecture: a folder, or a Hugging Face id that is cached")
    add("--draft-model", help="a draft model for it")
    add("--head", help="an EAGLE-3 head for it")
    add("--acceptance", type=float, default=0.8, help="imposed on random weights (default: %(default)s)")
    add("--models-folder", type=Path, metavar="DIR", help="keep the random weights here, about 19 GB")
    add = parser.add_argument_group("instead of running").add_argument
    add("--table", type=Path, metavar="REPORT", help="print a report's tables")
    add("--bundle", type=Path, metavar="FILE", help="write a .tar.xz with all that a host without a network lacks")
    add("--host-python", default="3.12", metavar="VERSION", help="that host's Python (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part '{min(unknown)}'; choose from {', '.join(PARTS)}")
    if not 0 < arguments.acceptance <= 1:
        parser.error("--acceptance must be above 0 and at most 1")
    if (arguments.draft_model or arguments.head) and not arguments.model:
        parser.error("--draft-model and --head need --model")
    return arguments


def check(arguments: argparse.Namespace) -> bool:
    """Runs the parts, prints the tables, and returns whether none failed."""
    if arguments.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")  # the GPU kernels run in their interpreter
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    machine = describe_machine(arguments.tritonserver)
    if not (machine.gpus or arguments.rehearse):
        raise MineDraftError("torch finds no GPU. Pass --rehearse to try the check itself on the CPU.")
    with tempfile.TemporaryDirectory(prefix="minedraft-check-") as scratch:
        options = Options(
            rehearsal=arguments.rehearse,
            gpus=len(machine.gpus),
            models_folder=os.path.abspath(arguments.models_folder or scratch),
            acceptance=arguments.acceptance,
            model=_absolute(arguments.model),
            draft_model=_absolute(arguments.draft_model),
            head=_absolute(arguments.head),
            tritonserver=machine.tritonserver_path,
            peers={(name or url): url for name, _, url in (peer.rpartition("=") for peer in arguments.peer)},
            request_rates=arguments.request_rate,
        )
        report = Report.continuing(arguments.report, machine, options.describe_models())
        results = run_parts(arguments.parts, options, report, arguments.report, Path(scratch))
    print(f"\n{format_report(report)}\n\nThe report is {arguments.report}.")
    return all(result.status in ("passed", "skipped") for result in results)


def _absolute(model: str | None) -> str | None:
    return os.path.abspath(os.path.expanduser(model)) if model and is_local(model) else model


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is stopped too
    try:
        if arguments.bundle:
            bundle.write(arguments.bundle, arguments.host_python)
        elif arguments.table:
            print(format_report(Report.read(arguments.table)))
        else:
            return 0 if check(arguments) else 1
    except (MineDraftError, OSError) as error:
        print(f"gpu_check: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
