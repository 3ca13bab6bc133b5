"""Exported and committed model repositories, served as a stock tritonserver would."""

import json
import shutil
from pathlib import Path

import pytest

from minedraft.cli.main import main
from minedraft.launch.addresses import Addresses
from minedraft.launch.installation import find_installation
from minedraft.launch.repository import template_repository
from minedraft.launch.server import Server, read_url
from minedraft.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL
from minedraft_client import Client, UnavailableError
from support.servers import Served


def files_under(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_an_export_is_served_offline_from_read_only_folders_and_holds_no_token(
    tiny_folders, tiny_oracle, tmp_path, monkeypatch
):
    mount = tmp_path / "mount"
    target, drafter = (
        shutil.copytree(folder, mount / name) for folder, name in zip(tiny_folders, ("target", "drafter"), strict=True)
    )
    monkeypatch.setenv("HF_TOKEN", "hf_secret_token")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--model", target, "--draft-model", drafter, "--target-device", "cpu", "--mode", "parallel", "-k", "2"]
    assert main(["export", str(mount / "models"), *map(str, flags)]) == 0
    assert not any(b"hf_secret" in path.read_bytes() for path in (mount / "models").rglob("*") if path.is_file())
    before = files_under(mount)
    for path in before:
        path.chmod(0o555)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    reloadable = ["--model-control-mode=explicit", "--load-model=*"]
    with Server(find_installation(), mount / "models", Addresses(), print, reloadable) as server:
        server.wait_until_ready()
        with Client(server.addresses.url("grpc")) as client:
            answer = client.generate([9, 8, 7], temperature=0, ignore_eos=True)
            # A reloaded verifier has lost its KV: an error, and never wrong text.
            for action in ("unload", "load"):
                read_url(f"{server.addresses.url('http')}/v2/repository/models/verifier/{action}", {})
            with pytest.raises(UnavailableError, match="lost its KV"):
                client.generate([9, 8, 7])
    assert answer.token_ids == tiny_oracle.greedy([9, 8, 7], 16) and answer.accepted_tokens
    # Root ignores the modes, so look too. Python itself may try to cache model.py.
    assert {path for path in files_under(mount).keys() - before if "__pycache__" not in path.parts} == set()
    assert all(path.stat().st_mtime_ns == moment for path, moment in before.items() if path.is_file())


def test_an_export_of_the_first_release_is_still_served(tiny_folders, tiny_oracle, tmp_path):
    repository = shutil.copytree(Path(__file__).parents[1] / "stored" / "export-1", tmp_path / "models")
    for name, named, folder in zip(
        ("verifier", "drafter"), (DEFAULT_MODEL, DEFAULT_DRAFT_MODEL), tiny_folders, strict=True
    ):
        config = repository / name / "config.pbtxt"
        config.write_text(config.read_text().replace(named, folder))
    with Server(find_installation(), repository, Addresses(), print) as server:
        server.wait_until_ready()
        with Client(server.addresses.url("grpc")) as client:
            assert client.generate([9, 8, 7], temperature=0, ignore_eos=True).token_ids == tiny_oracle.greedy(
                [9, 8, 7], 16
            )


def test_the_committed_repository_is_served_as_it_stands():
    with Server(find_installation(), template_repository(), Addresses(), print, ["--model-config-name=cpu"]) as server:
        server.wait_until_ready()
        served = Served(server)
        messages = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
        status, answer = served.generate(messages=messages, temperature=0, return_finish_reason=True)
        assert (status, answer["finish_reason"]) == (200, "stop") and "Paris" in answer["text_output"]
        assert served.probe.scrape(finished=1).series["vllm:num_requests_running"][0][0]["model_name"] == DEFAULT_MODEL
    assert server.process.returncode == 0
