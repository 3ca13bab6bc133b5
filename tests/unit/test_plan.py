"""`minedraft plan`, on the example profile in docs/benchmarking.md and on stored results."""

import json
import re
from pathlib import Path

import pytest

from minedraft.cli.main import main

ROOT = Path(__file__).parents[2]
PROFILE = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "benchmarking.md").read_text(), re.DOTALL)[1]
SMALL_LOAD = ("--concurrency", "8", "--prompt-tokens", "32", "--output-tokens", "32", "-k", "3")


def run_plan(capsys, path, *flags):
    """Runs the command, and returns its table as one dict for each row."""
    assert main(["plan", str(path), *flags]) == 0
    note, _, headings, _, *rows = capsys.readouterr().out.splitlines()
    assert note.startswith("SIMULATED")
    return [
        dict(zip(*([cell.strip() for cell in line.strip("|").split("|")] for line in (headings, row)), strict=True))
        for row in rows
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_layouts_are_sorted_by_throughput_and_show_their_kv_cache_size(tmp_path, capsys, encoding):
    (tmp_path / "profile.json").write_text(PROFILE, encoding)
    rows = run_plan(capsys, tmp_path / "profile.json", "--gpus", "3", *SMALL_LOAD)
    by_layout = {(row["replicas"], row["tensor parallel"], row["drafter"]): row for row in rows}
    assert len(by_layout) == 6
    assert by_layout["3", "1", "none"]["KV tokens a replica"] == f"{int((72e9 - 64e9) / 262144):,}"
    assert by_layout["3", "1", "shares a GPU"]["KV tokens a replica"] == f"{int((72e9 - 67.4e9) / (262144 + 114688)):,}"
    rates = [float(row["tokens/s"]) for row in rows]
    assert rates == sorted(rates, reverse=True) and rows[0]["drafter"] != "none"
    assert all(
        float(row["per GPU"]) == pytest.approx(float(row["tokens/s"]) / int(row["GPUs"]), abs=0.1) for row in rows
    )


def test_a_layout_that_cannot_hold_the_model_says_so(tmp_path, capsys):
    (tmp_path / "profile.json").write_text(PROFILE)
    rows = run_plan(capsys, tmp_path / "profile.json", "--gpus", "2", "--gpu-memory", "48", *SMALL_LOAD)
    assert all((row["mode"] == "does not fit") == (row["tensor parallel"] == "1") for row in rows)


def test_results_of_format_1_still_open_and_are_predicted_within_15_percent(capsys):
    rows = run_plan(capsys, ROOT / "tests" / "stored" / "results-1.json")
    assert len(rows) == 3
    assert all(
        float(row["simulated tokens/s"]) == pytest.approx(float(row["measured tokens/s"]), rel=0.15) for row in rows
    )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"format_version": 2}, "has format 2"),
        ({"verifier": {"costs": {"pass_seconds": [[8, 0.1], [1, 0.2]]}}}, "tokens ascending"),
        ({"verifier": {"costs": {"pass_seconds": [[1, 0.1]]}}, "acceptence": 0.5}, "acceptence"),
    ],
)
def test_a_bad_profile_fails_with_a_message_that_names_the_problem(tmp_path, capsys, document, message):
    (tmp_path / "profile.json").write_text(json.dumps(document))
    assert main(["plan", str(tmp_path / "profile.json"), "--gpus", "1"]) == 1
    assert message in capsys.readouterr().err
