"""`serve` starts from any folder and with any paths, or says why not."""

import os
import resource
import shutil
import signal
import site
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import minedraft
from minedraft.cli.main import main
from minedraft.errors import StartupError
from minedraft.launch import preflight, start_monitor
from minedraft.launch.addresses import Addresses
from minedraft.launch.http import read_url
from minedraft.launch.installation import Installation, find_installation
from minedraft.launch.server import Server, running_server
from minedraft.launch.supervision import Supervisor
from minedraft_client import Client
from support.commands import FREE_PORTS
from support.servers import deployment

pytestmark = pytest.mark.slow

AWKWARD = "dossier d'été (模型) $x; a"
PROMPT, GREEDY = [9, 8, 7], {"temperature": 0, "ignore_eos": True}


def plant_modules(folder):
    """Files that Python would import instead of the real packages, if `folder` were on its path."""
    for name in ("kernels", "numpy", "torch", "msgspec"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('{name}.py of the working folder was run')")


def test_serve_starts_with_awkward_letters_in_every_path_and_python_files_in_its_folder(
    tiny_folders, tiny_oracle, tmp_path
):
    """The folder holds the interpreter, the packages, the models, HOME and TMPDIR, and some paths are relative."""
    root = tmp_path / AWKWARD
    for name in ("home", "tmp", "venv/bin"):
        (root / name).mkdir(parents=True)
    plant_modules(root)
    for source, name in zip(tiny_folders, ("modèle", "ébauche"), strict=True):
        shutil.copytree(source, root / name)
    (root / "base").symlink_to(sys.base_prefix)
    (root / "venv/lib").symlink_to(Path(site.getsitepackages()[0]).parents[1])
    (root / "venv/bin/python").symlink_to(os.path.realpath(sys.executable))
    (root / "venv/pyvenv.cfg").write_text(f"home = {root}/base/bin\n", "utf-8")
    (root / "src").symlink_to(Path(minedraft.__file__).parents[2])
    (root / "câche/minedraft").mkdir(parents=True)
    for built in Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "minedraft").glob("kernels-*.so"):
        shutil.copy2(built, root / "câche/minedraft")  # saves compiling the kernels again
    environment = os.environ | {"HOME": str(root / "home"), "TMPDIR": str(root / "tmp"), "XDG_CACHE_HOME": "câche"}
    environment["PYTHONPATH"] = f"{root}/src/python_backends:{root}/src/client"
    flags = "--model ./modèle --draft-model ébauche --dtype float32 --mode sequential --target-device cpu -tp 2"
    command = [root / "venv/bin/python", "-m", "minedraft", "serve", *flags.split(), *FREE_PORTS]
    stderr = tmp_path / "stderr"
    with (
        stderr.open("w") as log,
        subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as serve,
    ):
        try:
            ready = serve.stdout.readline()
            assert ready.startswith("Ready"), stderr.read_text()
            with Client(ready.split()[2], timeout=120) as client:
                answer = client.generate(PROMPT, **GREEDY)
                chosen = client.generate("x", structured_outputs={"choice": ["oui"]})  # a worker loads the tokenizer
        finally:
            serve.send_signal(signal.SIGINT)
    assert answer.token_ids == tiny_oracle.greedy(PROMPT, 16) and answer.accepted_tokens and chosen.text == "oui"
    assert serve.returncode == 0 and "plain torch" not in stderr.read_text()
    assert not list((root / "tmp").glob("minedraft*"))


def test_an_export_is_served_from_an_awkward_path_and_survives_running_out_of_file_descriptors(
    tiny_folders, tiny_oracle, tmp_path, monkeypatch
):
    root = tmp_path / AWKWARD
    model = shutil.copytree(tiny_folders[0], root / "modèle")
    assert main(["export", str(root / "dépôt 1"), "--model", str(model), "--target-device", "cpu"]) == 0
    monkeypatch.chdir(root)
    with Server(find_installation(), Path("dépôt 1"), Addresses(), print) as server:
        server.wait_until_ready()
        supervisor, limits = Supervisor(server, silent_seconds=1), resource.getrlimit(resource.RLIMIT_NOFILE)
        supervisor.poll()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            for _ in range(10):  # five times as many as make an orchestrator count as hung
                supervisor.poll()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with Client(server.addresses.url("grpc")) as client:
            assert client.generate(PROMPT, **GREEDY).token_ids == tiny_oracle.greedy(PROMPT, 16)


def test_a_server_holds_its_ports_while_it_loads_and_then_answers_at_a_host_name(tiny_folders):
    wanted = deployment("--model", tiny_folders[0], "--target-device", "cpu")
    with Server(find_installation(), wanted, Addresses("localhost"), print) as server:
        addresses = server.addresses
        for port in (addresses.http, addresses.grpc, addresses.metrics):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind((addresses.host, port))
        server.wait_until_ready()
        assert "nv_inference_count" in read_url(f"{addresses.url('metrics')}/metrics")


def start(installation, model):
    with Server(installation, deployment("--model", model, "--target-device", "cpu"), Addresses(), print) as server:
        server.wait_until_ready()


def with_stub(folder, script):
    """The bundled server, with a shell script as the program that runs its models."""
    stub, bundled = folder / "triton_python_backend_stub", find_installation()
    stub.write_text(f"#!/bin/sh\n[ $# = 0 ] && exit 1\n{script}\n")  # Triton first runs it without arguments
    stub.chmod(0o755)
    return Installation(bundled.binary, stub, bundled.libpython)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo libfoo.so is missing; exit 127", r"ended with status 127 \(the last output was: libfoo.so is missing\)"),
        ("kill -KILL $$", "was killed, perhaps for lack of memory"),
        (
            'case $1 in *verifier*) exec sleep 1000;; esac; exec "$REAL_STUB" "$@"',
            "none of its processes has computed or read anything for 3 s",
        ),
    ],
)
def test_a_start_whose_models_die_or_freeze_at_once_fails_with_the_reason(
    tiny_folders, tmp_path, monkeypatch, script, message
):
    monkeypatch.setattr(start_monitor, "STALL_SECONDS", 3 if "sleep" in script else 120)
    monkeypatch.setenv("REAL_STUB", str(find_installation().stub))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # a failed start keeps its log
    with pytest.raises(StartupError, match=message):
        start(with_stub(tmp_path, script), tiny_folders[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a Triton that finds no GPU")
def test_a_triton_that_cannot_use_the_gpu_is_started_again_without_gpu_instances(tiny_folders, monkeypatch):
    """The second start gets as far as the worker, which only here finds no GPU either."""
    monkeypatch.setattr(preflight, "check_exists", lambda _: None)
    messages = []
    wanted = deployment("--model", tiny_folders[0], "--target-device", "cuda:0")
    with (
        pytest.raises(StartupError, match="There is no GPU cuda:0"),
        running_server(wanted, Addresses(), messages.append),
    ):
        pass
    assert any(
        text.startswith("Triton cannot use the GPU") and "again with KIND_MODEL instances" in text for text in messages
    )
