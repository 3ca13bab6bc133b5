"""The minedraft command, as a user runs it."""

import asyncio
import json
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp
import psutil
import pytest

from minedraft.bench.load import peer_sender, run_load
from minedraft.bench.workload import Case, Prompt, Workload
from minedraft.errors import MineDraftError
from minedraft.launch.http import read_url
from minedraft.launch.installation import find_installation
from minedraft_client import Client, InvalidRequestError
from support.servers import MINEDRAFT, minedraft

GREEDY = ("--max-tokens", 12, "--ignore-eos")


def answer_to(oracle, text):
    return oracle.decode(oracle.greedy(oracle.chat(text), 12))


@pytest.mark.slow
def test_serve_prints_one_ready_line_and_stops_cleanly_on_ctrl_c(tiny_folders):
    ports = [flag for service in ("http", "grpc", "metrics") for flag in (f"--{service}-port", "0")]
    speculative = json.dumps({"method": "draft_model", "model": tiny_folders[1], "num_speculative_tokens": 2})
    command = [
        *MINEDRAFT,
        "serve",
        "--model",
        tiny_folders[0],
        "--speculative-config",
        speculative,
        "--tritonserver",
        find_installation().binary,
        *ports,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as serve:
        try:
            ready = serve.stdout.readline()
            _, url, _, body = shlex.split(ready.partition("Try: ")[2])
            assert json.loads(read_url(url, json.loads(body)))["text_output"].startswith("Once upon a time")
            with pytest.raises(Exception, match="minedraft_control is off"):
                read_url(url, {"stream": False, "minedraft_control": "{}"})
            children = psutil.Process(serve.pid).children(recursive=True)
            mapped = {each.path for child in children for each in child.memory_maps()}
            regions = [Path(path) for path in mapped if path.startswith("/dev/shm/")]
            listening = {
                each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"
            }
            assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        finally:
            serve.send_signal(signal.SIGINT)
            rest, progress = serve.communicate(timeout=60)
    assert (serve.returncode, rest) == (0, "")
    assert re.search(r"verifier: \w+ forward on (native|plain torch)", progress) and "drafter: loading" in progress
    assert "Traceback" not in progress
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=5)[1])
    assert regions and not any(region.exists() for region in regions)


@pytest.mark.slow
def test_generate_starts_a_server_if_none_is_named(tiny_folders, tiny_oracle):
    result = minedraft(
        "generate", "Hi", "--model", tiny_folders[0], "--draft-model", tiny_folders[1], "--mode", "sequential", *GREEDY
    )
    assert result.stdout == answer_to(tiny_oracle, "Hi").replace("\r", "\n") + "\n", result.stderr
    assert re.search(r"12 tokens in .* tokens/s, acceptance \d+%", result.stderr.splitlines()[-1])


@pytest.mark.slow
def test_a_worker_that_fails_to_load_is_reported_in_one_line(tiny_folders, tmp_path):
    broken = shutil.copytree(tiny_folders[0], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes((broken / "model.safetensors").read_bytes()[:5000])
    result = minedraft("generate", "Hi", "--model", broken)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"minedraft: Cannot load the weights of '{broken}'")


def test_a_file_of_prompts_gives_the_same_answers_in_any_encoding_and_format(tiny_server, tiny_oracle, tmp_path):
    prompts = ["first", "sécond 聪", "third"]
    (tmp_path / "clean.txt").write_text("\n".join(prompts))
    (tmp_path / "windows.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-16"))
    (tmp_path / "bom.jsonl").write_bytes(
        "\r\n".join(json.dumps({"prompt": each}) for each in prompts).encode("utf-8-sig")
    )
    for name in ("clean.txt", "windows.txt", "bom.jsonl"):
        result = minedraft("generate", "--url", tiny_server.http, "--file", tmp_path / name, *GREEDY)
        lines = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
        assert [(line["prompt"], line["text"]) for line in lines] == [
            (each, answer_to(tiny_oracle, each)) for each in prompts
        ]
        assert "3/3" in result.stderr


def test_a_bad_prompt_in_a_file_fails_alone(tiny_server, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "top_p": 9}\n{"prompt": "b", "id": 5, "max_tokens": 3}\n')
    result = minedraft(
        "generate", "--url", tiny_server.grpc, "-f", tmp_path / "a.jsonl", "-o", tmp_path / "out", *GREEDY
    )
    bad, good = map(json.loads, (tmp_path / "out").read_text().split("\n")[:-1])
    assert result.returncode == 1 and "line 1: top_p" in result.stderr
    assert "top_p" in bad["error"] and (good["id"], good["output_tokens"]) == (5, 3)


def test_chat_keeps_its_history_until_it_is_cleared(tiny_server, tiny_oracle):
    result = minedraft("chat", "--url", tiny_server.grpc, *GREEDY, input="Hi\nMore\n/clear\nHi\n")
    first = answer_to(tiny_oracle, "Hi")
    history = [
        {"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", first), ("user", "More"))
    ]
    with Client(tiny_server.grpc) as client:
        second = client.chat(history, temperature=0, max_tokens=12, ignore_eos=True).text
        with pytest.raises(InvalidRequestError):
            client.chat([{"role": "user"}])
    assert result.stdout == f"{first}\n{second}\n{first}\n".replace("\r", "\n")


class Peer(BaseHTTPRequestHandler):
    """A minimal OpenAI-compatible server, for `bench --peer`."""

    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "peer"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        events = [
            {"choices": [{"delta": {"content": "x"}}]},
            {"choices": [], "usage": {"completion_tokens": body["max_tokens"]}},
        ]
        if body.get("prompt") == "fail":
            events[-1] = {"error": {"message": "The engine died.", "code": 500}}
        self.answer("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    def answer(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_error_in_a_peers_stream_is_reported(peer):
    async def request(url):
        async with aiohttp.ClientSession() as session:
            send = await peer_sender(session, url, Workload("", 4, 0.0, None, 1, 128, 0))
            return [tokens async for tokens in send(Prompt("fail", 1), 0)]

    with pytest.raises(MineDraftError, match="The engine died"):
        asyncio.run(request(f"http://127.0.0.1:{peer.server_port}"))


def test_a_peer_has_over_a_second_to_go_idle_after_its_run(peer):
    async def timings(url):
        async with aiohttp.ClientSession() as session:
            send = await peer_sender(session, url, Workload("", 4, 0.0, None, 1, 128, 0))
            return await run_load(send, Case("peer", concurrency=1, peer=True), [Prompt("hello", 1)], 0)

    (timing,) = asyncio.run(timings(f"http://127.0.0.1:{peer.server_port}"))
    assert time.monotonic() > timing.last_token + 1


@pytest.mark.slow
def test_bench_measures_every_case_and_plan_reads_its_results(tiny_folders, tmp_path, peer):
    files = {
        name: tmp_path / f"{name}.{suffix}"
        for name, suffix in (("json", "json"), ("trace", "json"), ("chart", "png"), ("timeline", "png"))
    }
    result = minedraft(
        *(
            "bench",
            "--model",
            tiny_folders[0],
            "--draft-model",
            tiny_folders[1],
            "--modes",
            "plain,sequential,parallel",
            "-k",
            2,
        ),
        *("--concurrency", 4, "--request-rate", 200, "--num-prompts", 6, "--output-tokens", 20, "--repeats", 2),
        *(
            "--peer",
            f"other=http://127.0.0.1:{peer.server_port}/v1",
            *(f"--{name}={path}" for name, path in files.items()),
        ),
    )
    assert result.returncode == 0, result.stderr
    assert all(
        heading in result.stdout
        for heading in (
            "tokens/s",
            "first token s",
            "ms/token",
            "p99 s",
            "verifier busy",
            "drafter busy",
            "by position",
        )
    )
    cases = json.loads(files["json"].read_text())["cases"]
    assert [each["case"]["mode"] for each in cases] == ["plain", "sequential", "parallel", "other"] * 2
    for each in cases:
        assert [run["output_tokens"] for run in each["runs"]] == [120, 120]
        assert bool(each["runs"][0]["drafter_busy"]) == bool(each["case"]["k"])
    assert set(cases[1]["runs"][0]["steps"]) == {"sequential"} and "parallel" in cases[2]["runs"][0]["steps"]
    assert {"verifier", "drafter"} <= set(cases[2]["runs"][0]["peak_memory"])
    assert all(body["ignore_eos"] and body["messages"] for body in peer.bodies) and len(peer.bodies) == 2 + 2 * 2 * 6
    assert {event["name"] for event in json.loads(files["trace"].read_text())["traceEvents"]} >= {
        "batch 0",
        "batch 1",
        "schedule",
    }
    assert all(files[name].read_bytes().startswith(b"\x89PNG") for name in ("chart", "timeline"))
    planned = minedraft("plan", files["json"]).stdout
    assert planned.startswith("SIMULATED") and "parallel k=2" in planned
