"""A start's checks run without torch where they can, and have the same outcome as with it."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest

from minedraft.errors import StartupError
from minedraft.launch.preflight import prepare
from support.servers import deployment

_PROGRAM = """
import pickle, sys
from minedraft.errors import StartupError
from minedraft.launch.preflight_process import run_preflight

messages = []
try:
    outcome = run_preflight(pickle.load(sys.stdin.buffer), messages.append)
except StartupError as error:
    outcome = str(error)
pickle.dump((outcome, messages, {"torch", "transformers"} & sys.modules.keys()), sys.stdout.buffer)
"""


def in_a_new_process(wanted):
    """Returns the deployment or the refusal, the messages, and which of the slow packages the process imported."""
    command = [sys.executable, "-c", _PROGRAM]
    result = subprocess.run(command, input=pickle.dumps(wanted), capture_output=True, check=True)
    assert b"Traceback" not in result.stderr
    return pickle.loads(result.stdout)


def test_models_on_disk_are_checked_without_torch(tiny_folders):
    wanted = deployment("--model", tiny_folders[0], "--draft-model", tiny_folders[1], "--target-device", "cpu")
    messages = []
    assert in_a_new_process(wanted) == (prepare(wanted, messages.append), messages, set())


def test_a_check_that_needs_torch_gets_it(tiny_folders, tmp_path):
    """Without weight files, the size comes from a model that is built on torch's meta device."""
    folder = shutil.copytree(tiny_folders[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 40}))
    wanted = deployment("--model", folder, "--target-device", "cpu")
    with pytest.raises(StartupError, match="Too little memory") as expected:
        prepare(wanted, print)
    refusal, _, _ = in_a_new_process(wanted)
    assert refusal.partition(" and ")[0] == str(expected.value).partition(" and ")[0]  # the free memory varies
