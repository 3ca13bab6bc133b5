"""What `serve` does with each kind of GPU driver. NVIDIA's is a small C library that this test builds."""

import json
import os
import subprocess
import sys

import pytest
import torch

from minedraft.launch import preflight
from minedraft.launch.repository import read_config, server_flags, write_repository
from minedraft.runtime.gpu_memory import reserved_bytes
from minedraft.settings import WorkerSettings, from_parameters
from support import heads
from support.servers import deployment

DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 133 && device == 1; return 0; }
"""
# The loader reads LD_LIBRARY_PATH only when a process starts.
ASK = """
import json, subprocess, sys
from minedraft.errors import StartupError
from minedraft.launch.environment import server_environment
from minedraft.launch.installation import find_installation
from minedraft.launch.scratch import Scratch
from minedraft.runtime import gpu_driver

gpu_driver.is_rocm = lambda: False  # saves importing torch
gpu_driver.check_driver_version("12.8")
try:
    gpu_driver.check_driver_version("13.0")
except StartupError as error:
    too_old = str(error)
opens = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so').cuInit"]
print(json.dumps({
    "too_old": too_old,
    "mps": [gpu_driver.runs_processes_concurrently(gpu) for gpu in (0, 1)],
    "obstacles": [gpu_driver.why_no_gpu_tensors(), gpu_driver.why_no_gpu_tensors("libcuda.so.1")],
    "server_opens_it": not subprocess.call(opens, env=server_environment(find_installation(), Scratch())),
}))
"""
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would answer")


def test_a_driver_is_asked_for_its_version_and_mps_and_gets_the_name_that_triton_opens(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    found = json.loads(subprocess.check_output([sys.executable, "-c", ASK], env=environment))
    assert "supports only CUDA 12.4. Install driver 580 or later" in found.pop("too_old")
    assert found == {"mps": [False, True], "obstacles": ["libcuda.so cannot be loaded", None], "server_opens_it": True}


@pytest.mark.parametrize(
    ("hip", "release", "reason", "kind"),
    [
        ("7.0", "6.8", "Triton does not take ROCm tensors", "KIND_MODEL"),
        (None, "5.15-microsoft-standard-WSL2", "CUDA IPC does not work on WSL 2", "KIND_GPU"),
        (None, "6.8", "libcuda.so.1 cannot be loaded", "KIND_GPU"),
    ],
)
def test_serve_falls_back_to_host_transport_and_says_why(tmp_path, monkeypatch, hip, release, reason, kind):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.setattr(preflight, "check_exists", lambda _: None)
    case, messages = heads.build("eagle3, speculators", tmp_path), []
    devices = "--target-device", "cuda:0", "--draft-device", "cuda:0"
    prepared = preflight.prepare(
        deployment("--model", case.target, "--draft-model", case.head, *devices), messages.append
    )
    assert f"using --transport host, because {reason}" in messages
    assert any("take turns on cuda:0" in text and "MPS" in text for text in messages) == (hip is None)
    assert not [flag for flag in server_flags(prepared) if "cuda" in flag]
    write_repository(prepared, tmp_path / "models")
    for name in ("verifier", "drafter"):
        config = read_config(tmp_path / "models" / name / "config.pbtxt")
        (group,), parameters = (
            config.instance_group,
            {key: each.string_value for key, each in config.parameters.items()},
        )
        settings = from_parameters(WorkerSettings, parameters)
        assert group.Kind.Name(group.kind) == kind and (list(group.gpus) == [0] or settings.device == "cuda:0")
        assert settings.transport == settings.partner.transport == "host"
        assert parameters["FORCE_CPU_ONLY_INPUT_TENSORS"] == "yes"


def test_sizing_leaves_room_for_the_graphs_and_for_contexts_that_open_later():
    def reserved(*, drafting=True, graphs=True, **changes):
        settings = WorkerSettings(model="0.6B", device="cuda:0", **changes)
        return reserved_bytes(settings, 28, 151_936, 40_960, drafting=drafting, graphs=graphs) / 1e9

    assert reserved() - reserved(transport="host") == pytest.approx(1.2)
    assert reserved(num_speculative_tokens=0) == reserved(num_speculative_tokens=0, transport="host")  # no drafter
    assert 0.9 < reserved() - reserved(graphs=False) < 1.2  # about 100,000 nodes
    assert 0.47 < reserved(drafting=False) - reserved(drafting=False, graphs=False) < 0.6  # mostly 512 rows of logits
