"""Exported repositories, benchmark results and draft heads that the release wrote can still be used."""

import ast
import importlib.util
from pathlib import Path

import msgspec
import pytest

from compatibility import heads
from compatibility.models import TARGET_FOLDER, save_model
from compatibility.stored import STORED, breaking_changes, copy_stored, read_reference
from minedraft.bench.results import read_stored


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("export-*/*/1/model.py")), ids=lambda path: "/".join(path.parts[-4:-2])
)
def test_the_class_that_an_exported_model_imports_exists(path):
    """The modules can be imported only inside Triton, so their source is read."""
    (statement,) = ast.parse(path.read_text()).body
    source = Path(importlib.util.find_spec(statement.module).origin).read_text()
    classes = {node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
    assert statement.names[0].name in classes


def test_every_value_in_benchmark_results_is_read():
    def with_lists_as_dicts(value):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        return {key: with_lists_as_dicts(each) for key, each in value.items()} if isinstance(value, dict) else value

    results = msgspec.to_builtins(read_stored(STORED / "results-1.json"))
    assert breaking_changes(*map(with_lists_as_dicts, (read_reference("results-1"), results))) == []


@pytest.mark.parametrize("method", heads.METHODS)
def test_a_trained_head_has_as_many_drafts_accepted_as_in_the_release(method, tmp_path):
    target, reference = save_model("head_target", tmp_path / "target"), read_reference("heads-1")
    head = copy_stored(f"heads-1/{method}", tmp_path / "head", {TARGET_FOLDER: target})
    assert heads.generate(target, head, reference["prompts"].values()) == reference["answers"][method]
