"""Exported and committed model repositories, served as a plain tritonserver serves them."""

import json
import shutil
import subprocess
from pathlib import Path

import openai
import pytest

from minedraft.cli.main import main
from minedraft.launch.addresses import Addresses
from minedraft.launch.installation import find_installation
from minedraft.launch.repository import template_repository
from minedraft.launch.server import Server
from minedraft.settings import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL
from minedraft_client import Client, UnavailableError
from support.gates import Gate
from support.servers import MINEDRAFT, Served

pytestmark = pytest.mark.slow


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
            # After an operator reloads the verifier, the prefix cache must not hit the KV that was lost.
            for action in ("unload", "load"):
                server.ask(f"repository/models/verifier/{action}", {})
            assert (
                client.generate([9, 8, 7, *answer.token_ids], temperature=0, max_tokens=4, ignore_eos=True).token_ids
                == tiny_oracle.greedy([9, 8, 7], 20)[16:]
            )
    assert answer.token_ids == tiny_oracle.greedy([9, 8, 7], 16) and answer.accepted_tokens
    # Root ignores file modes, so also check that nothing was written. Python may still cache model.py.
    assert {path for path in files_under(mount).keys() - before if "__pycache__" not in path.parts} == set()
    assert all(path.stat().st_mtime_ns == moment for path, moment in before.items() if path.is_file())


def test_an_export_of_the_first_release_is_still_served_and_fails_at_once_without_its_verifier(
    tiny_folders, tiny_oracle, tmp_path
):
    repository = shutil.copytree(Path(__file__).parents[1] / "stored" / "export-1", tmp_path / "models")
    for name, named, folder in zip(
        ("verifier", "drafter"), (DEFAULT_MODEL, DEFAULT_DRAFT_MODEL), tiny_folders, strict=True
    ):
        config = repository / name / "config.pbtxt"
        config.write_text(config.read_text().replace(named, folder))
    verifier = Gate(tmp_path, "verifier")
    verifier.install(repository)
    with Server(find_installation(), repository, Addresses(), print) as server:
        server.wait_until_ready()
        with Client(server.addresses.url("grpc")) as client:
            assert client.generate([9, 8, 7], temperature=0, ignore_eos=True).token_ids == tiny_oracle.greedy(
                [9, 8, 7], 16
            )
            with verifier.slowed():
                stream = client.stream([5], max_tokens=None, n=64, ignore_eos=True, timeout=60)
                next(stream)
                server.processes()["verifier"].kill()
            for ask in (lambda: list(stream), lambda: client.generate([5], timeout=60), client.check_health):
                with pytest.raises(UnavailableError, match="this server cannot reload it"):
                    ask()


def test_the_committed_repository_is_served_unchanged_and_calls_a_tool_through_the_gateway_command():
    with Server(find_installation(), template_repository(), Addresses(), print, ["--model-config-name=cpu"]) as server:
        server.wait_until_ready()
        served = Served(server)
        messages = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
        status, answer = served.generate(messages=messages, temperature=0, return_finish_reason=True)
        assert (status, answer["finish_reason"]) == (200, "stop") and "Paris" in answer["text_output"]
        assert served.probe.scrape(finished=1).series["vllm:num_requests_running"][0][0]["model_name"] == DEFAULT_MODEL

        command = [*MINEDRAFT, "gateway", "--url", served.http, "--openai-port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as gateway:
            try:
                sdk = openai.OpenAI(base_url=gateway.stdout.readline().split()[-1], api_key="none")
                city = {"type": "object", "properties": {"city": {"type": "string"}}}
                (choice,) = sdk.chat.completions.create(
                    model=DEFAULT_MODEL,
                    messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
                    tools=[{"type": "function", "function": {"name": "get_weather", "parameters": city}}],
                    temperature=0,
                    max_tokens=60,
                ).choices
            finally:
                gateway.terminate()
        assert gateway.returncode == 0 and choice.finish_reason == "tool_calls", choice
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert server.process.returncode == 0
