"""A start that cannot succeed fails with one clear line; devices and model repositories follow the flags."""

import json
import math
import os
import platform
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from minedraft import machine
from minedraft.checkpoints.hub import fetch
from minedraft.cli.main import main
from minedraft.errors import StartupError
from minedraft.launch.installation import check_platform, find_libpython
from minedraft.launch.placement import choose_devices
from minedraft.launch.preflight_process import run_preflight
from minedraft.launch.repository import read_config, template_repository, write_repository
from minedraft.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, EngineSettings, WorkerSettings, from_parameters
from support.servers import deployment

FREE_PORTS = ("--http-port", 0, "--grpc-port", 0, "--metrics-port", 0)


@pytest.fixture
def refusal(capsys):
    """A function that runs `minedraft serve`, checks that it fails with one line, and returns that line."""

    def start(*flags):
        assert main(["serve", *map(str, FREE_PORTS + flags)]) == 1
        lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("fetching")]
        assert len(lines) == 1 and lines[0].startswith("minedraft: ")
        return lines[0]

    return start


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "/no/such/folder"), "folder '/no/such/folder' does not exist"),
        (("--model", "not a/valid/name"), "There is no model 'not a/valid/name'"),
        (("--target-device", "cuda:99"), "no GPU 'cuda:99'"),
        (("--target-device", "cpu:9999"), "no core 9999"),
        (("--target-device", "gpu0"), "'gpu0' is not a device"),
        (("--num-kv-blocks", 4), "too small for one request: 4 blocks of 16 hold 64 tokens and the context is 8448"),
        (("--max-model-len", 9000), "beyond the 8448 positions"),
        (("--num-kv-blocks", 10**10), "Too little memory for the KV cache"),
        (("--mode", "parallel"), "needs a drafter"),
        (("--max-num-seqs", 9, "--max-num-batched-tokens", 8), "must be at least max_num_seqs"),
        (("--speculative-config", '{"method": "medusa"}'), 'method="medusa" is not supported'),
        (("--tritonserver", "/no/tritonserver"), "not a program"),
        (
            ("--hf-overrides", '{"alibi": true, "max_position_embeddings": 8}', "--max-model-len", 9),
            "beyond the 8 positions",
        ),
    ],
)
def test_a_bad_setting_is_reported_in_one_line(refusal, tiny_folders, flags, message):
    assert message in refusal("--model", tiny_folders[0], *flags)


def test_a_port_in_use_is_reported(refusal, tiny_folders):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal("--model", tiny_folders[0], "--grpc-port", port)


def test_too_little_memory_is_reported_with_the_amount_needed(refusal, tiny_folders, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 300_000_000)
    assert "Too little memory: the models need about 0.8 GB" in refusal("--model", tiny_folders[0])


def test_a_drafter_with_another_vocabulary_is_refused(refusal, tiny_folders, tmp_path):
    file = shutil.copytree(tiny_folders[1], tmp_path / "drafter") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    first = vocabulary["a"]
    vocabulary["a"], vocabulary["z"] = vocabulary["z"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    assert f"first at id {first} ('z' against 'a')" in refusal("--model", tiny_folders[0], "--draft-model", file.parent)


class Hub(BaseHTTPRequestHandler):
    """A local model hub with the real one's errors. Its one model lists a newer commit than it has files for."""

    HELD = "a" * 40
    FILES = ("config.json", "model.safetensors")

    def do_GET(self):
        if "/gated" in self.path:
            self.answer(403, {}, {"X-Error-Code": "GatedRepo"})
        elif "/empty" in self.path:
            self.answer(404, {}, {"X-Error-Code": "EntryNotFound"})
        elif "/mirrored/resolve/" in self.path:
            self.answer(200, {}, {"X-Repo-Commit": self.HELD, "ETag": "b" * 40})
        elif f"/mirrored/tree/{self.HELD}" in self.path:
            self.answer(200, [{"type": "file", "path": name, "size": 2, "oid": "b" * 40} for name in self.FILES], {})
        elif "/mirrored/revision/" in self.path:
            commit = self.HELD if self.HELD in self.path else "c" * 40
            files = [{"rfilename": name} for name in self.FILES]
            self.answer(200, {"id": "someone/mirrored", "sha": commit, "siblings": files}, {})
        else:
            self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/gated", "is a gated model. Accept its terms"),
        ("someone/typo", "There is no model 'someone/typo'"),
        ("someone/empty", "it has no config.json"),
    ],
)
def test_hub_errors_are_explained(refusal, hub, name, message):
    assert message in refusal("--model", name)


def test_a_model_is_fetched_from_an_outdated_mirror_and_then_found_offline(hub, monkeypatch):
    folder = fetch("someone/mirrored")
    assert (folder.name, sorted(os.listdir(folder))) == (Hub.HELD, list(Hub.FILES))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("someone/mirrored") == folder


def test_a_start_asks_the_hub_once_for_a_models_commit(hub, tiny_folders, monkeypatch):
    folder = fetch("someone/mirrored")
    for name in Hub.FILES:
        (folder / name).unlink()
    shutil.copytree(tiny_folders[0], folder, dirs_exist_ok=True)
    paths = []
    monkeypatch.setattr(Hub, "log_message", lambda request, *_: paths.append(request.path))
    assert run_preflight(deployment("--model", "someone/mirrored"), print).verifier.model == str(folder)
    assert [path for path in paths if Hub.HELD not in path] == ["/someone/mirrored/resolve/main/config.json"]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (("Darwin", "arm64", (3, 11), ("", "")), "runs on Linux"),
        (("Linux", "x86_64", (3, 13), ("glibc", "2.39")), "needs Python 3.10 to 3.12, and this is 3.13"),
        (("Linux", "x86_64", (3, 11), ("glibc", "2.31")), "needs glibc 2.35"),
        (("Linux", "x86_64", (3, 11), ("", "")), "needs glibc 2.35"),
    ],
)
def test_an_unsupported_platform_is_refused(found, message):
    with pytest.raises(StartupError, match=message):
        check_platform(*found)


def test_the_platform_is_checked_before_any_linux_only_call(refusal, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert "Triton runs on Linux" in refusal()


def test_a_missing_libpython_is_reported_with_the_remedy(tmp_path):
    with pytest.raises(StartupError, match=r"needs libpython3.*apt-get install"):
        find_libpython([tmp_path])


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
    ],
)
def test_a_containers_cpu_limit_caps_the_threads(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.cpu_limit(tmp_path) == cores
    assert machine.thread_count((5000, 5001, 5002), tmp_path) == (3 if cores == math.inf else 1)


def test_a_containers_memory_limit_caps_the_available_memory(tmp_path):
    (tmp_path / "memory.max").write_text("1000")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    assert machine.available_memory(tmp_path) == 700


@pytest.mark.parametrize(
    ("cores", "gpus", "mode", "asked", "placed"),
    [
        (2, 0, "auto", (None, None), ("cpu", "cpu")),
        (2, 0, "parallel", (None, None), ("cpu:0", "cpu:1")),
        (1, 0, "parallel", (None, None), ("cpu", "cpu")),
        (8, 0, "auto", (None, None), ("cpu:0,1,2,3,4,5", "cpu:6,7")),
        (4, 0, "ahead", ("cpu:0-1", None), ("cpu:0,1", "cpu:2,3")),
        (4, 0, "parallel", (None, "cpu:0"), ("cpu:1,2,3", "cpu:0")),
        (4, 1, "auto", (None, None), ("cuda:0", "cuda:0")),
        (4, 2, "auto", ("cuda:1", None), ("cuda:1", "cuda:0")),
        (4, 2, "auto", (None, "cpu"), ("cuda:0", "cpu")),
        (4, 2, "auto", (None, "cuda:0"), ("cuda:1", "cuda:0")),
        (4, 3, "auto", ("cuda:0,1", None), ("cuda:0,1", "cuda:2")),
        (4, 2, "auto", ("cuda:0,1", None), ("cuda:0,1", "cuda:1")),
    ],
)
def test_devices_are_chosen_from_the_machine_and_the_flags(monkeypatch, cores, gpus, mode, asked, placed):
    monkeypatch.setattr(machine, "allowed_cores", lambda: tuple(range(cores)))
    monkeypatch.setattr(machine, "cpu_limit", lambda: math.inf)
    monkeypatch.setattr("minedraft.topology._read_list", lambda path: set())
    assert tuple(map(str, choose_devices(*asked, mode=mode, drafting=True, gpus=gpus))) == placed


def parameters_in(path):
    return {name: value.string_value for name, value in read_config(path).parameters.items()}


def test_an_export_holds_its_settings_and_devices(tmp_path):
    wanted = deployment(
        "--target-device",
        "cuda:1",
        "--draft-device",
        "cpu:0-1",
        "--hf-overrides",
        '{"a": "é"}',
        "--no-enable-prefix-caching",
        "-k",
        2,
    )
    write_repository(wanted, tmp_path)
    assert from_parameters(EngineSettings, parameters_in(tmp_path / "orchestrator/config.pbtxt")) == wanted.engine
    assert from_parameters(WorkerSettings, parameters_in(tmp_path / "drafter/config.pbtxt")) == wanted.drafter
    assert from_parameters(WorkerSettings, parameters_in(tmp_path / "verifier/config.pbtxt")).hf_overrides == {"a": "é"}
    (verifier,), (drafter,) = (
        read_config(tmp_path / name / "config.pbtxt").instance_group for name in ("verifier", "drafter")
    )
    assert (verifier.kind, list(verifier.gpus), drafter.kind) == (verifier.KIND_GPU, [1], drafter.KIND_CPU)
    with pytest.raises(StartupError, match="not an empty folder"):
        write_repository(wanted, tmp_path)


def test_the_committed_repository_agrees_with_itself_and_with_the_defaults():
    root = template_repository()
    orchestrator, oneshot = (read_config(root / name / "config.pbtxt") for name in ("orchestrator", "oneshot"))
    assert (list(orchestrator.input), orchestrator.output) == (oneshot.input[:-1], oneshot.output)  # max_tokens is last
    assert from_parameters(EngineSettings, parameters_in(root / "orchestrator/config.pbtxt")) == EngineSettings(
        served_model_name=DEFAULT_MODEL
    )
    for gpu, (name, model) in enumerate((("verifier", DEFAULT_MODEL), ("drafter", DEFAULT_DRAFT_MODEL))):
        files = root / name / "config.pbtxt", root / name / "configs/cpu.pbtxt"
        on_gpu, on_cpu = map(read_config, files)
        assert (list(on_gpu.instance_group[0].gpus), on_gpu.input, on_gpu.output) == (
            [gpu],
            on_cpu.input,
            on_cpu.output,
        )
        assert all(
            from_parameters(WorkerSettings, parameters_in(file)) == WorkerSettings(model=model) for file in files
        )


def test_a_repository_from_a_later_release_is_refused_with_its_format():
    with pytest.raises(StartupError, match="has format 2"):
        from_parameters(EngineSettings, {"format_version": "2"})


def test_every_flag_is_documented(capsys):
    pages = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    for command in ("serve", "check", "generate", "chat", "export", "bench", "plan", "train-head"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        flags = {
            word.strip(",")
            for line in capsys.readouterr().out.splitlines()
            if line.startswith("  -")
            for word in line.split()[:3]
            if word.startswith("--")
        }
        assert {flag for flag in flags if flag not in pages} <= {"--help"}
