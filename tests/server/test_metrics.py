"""The Prometheus metrics of a real server, and the dashboards, alerts and docs that name them."""

import json
import random
import re
from pathlib import Path

import psutil
import yaml

from minedraft.engine.metrics import definitions as names
from minedraft_client import Client

ROOT = Path(__file__).parents[2]


def test_the_metrics_agree_with_the_answer(tiny_server):
    before = tiny_server.settled()
    with Client(tiny_server.grpc) as client:
        answer = client.generate("count me", temperature=0, max_tokens=60, ignore_eos=True)
    after = tiny_server.settled()

    def increase(family, label=None):
        return after.get(family, label) - before.get(family, label)

    assert (increase(names.PROMPT_TOKENS), increase(names.GENERATION_TOKENS), increase(names.FINISHED, "length")) == (
        8,
        60,
        1,
    )
    assert (increase(names.DRAFT_TOKENS), increase(names.ACCEPTED)) == (answer.draft_tokens, answer.accepted_tokens)
    by_position = [increase(names.ACCEPTED_AT, str(position)) for position in range(3)]
    assert sum(by_position) == answer.accepted_tokens and by_position == sorted(by_position, reverse=True)
    assert increase(names.BUSY, "verifier") > 0 and increase(names.BUSY, "drafter") > 0
    ((labels, count),) = after.series["vllm:time_to_first_token_seconds_count"]
    assert count == before.series["vllm:time_to_first_token_seconds_count"][0][1] + 1
    assert labels == {"model_name": "tiny", "engine": "0", "model": "orchestrator", "version": "1"}


def test_a_second_request_with_the_same_long_prefix_computes_little(tiny_server, tiny_oracle):
    prefix = random.Random(0).choices(range(4, 260), k=1000)
    with Client(tiny_server.grpc) as client:
        client.generate([*prefix, 5, 6, 7], temperature=0, max_tokens=8, ignore_eos=True)
        before, prompt = tiny_server.settled(), [*prefix, 8, 9, 10]
        answer = client.generate(prompt, temperature=0, max_tokens=8, ignore_eos=True)
    after = tiny_server.settled()
    assert answer.token_ids == tiny_oracle.greedy(prompt, 8) and answer.draft_tokens
    assert after.get(names.CACHE_HITS) - before.get(names.CACHE_HITS) == 992
    for worker in ("verifier", "drafter"):
        assert 0 < after.get(names.COMPUTED, worker) - before.get(names.COMPUTED, worker) < len(prompt) / 10


def test_every_metric_and_label_that_the_dashboard_queries_exists(tiny_server):
    dashboard = json.loads((ROOT / "dashboards" / "minedraft.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    live = tiny_server.settled().series
    assert len(queries) > 20
    for query in queries:
        metrics = re.findall(r"\w+:\w+", query)
        assert metrics and all(live.get(name) for name in metrics), query
        labels = {label for name in metrics for series, _ in live[name] for label in series}
        assert {"model_name", *re.findall(r"by \((\w+)\)", query)} <= labels, query


def test_every_metric_is_published_and_documented(tiny_server):
    live, page = tiny_server.settled().series, (ROOT / "docs" / "metrics.md").read_text()
    for family in names.FAMILIES:
        assert live.get(family.name + "_count" * bool(family.buckets)), family.name
        assert f"`{family.name.partition(':')[2]}`" in page


def test_every_metric_and_label_in_the_alert_rules_exists(tiny_server):
    (group,) = yaml.safe_load((ROOT / "dashboards" / "alerts.yaml").read_text())["groups"]
    live, page = tiny_server.settled().series, (ROOT / "docs" / "operations.md").read_text()
    for rule in group["rules"]:
        (name,), wanted = re.findall(r"\w+:\w+", rule["expr"]), dict(re.findall(r'(\w+)="(\w+)"', rule["expr"]))
        assert any(wanted.items() <= labels.items() for labels, _ in live[name]), rule
        assert rule["alert"] in page


def test_workers_are_pinned_to_separate_cores_and_sleep_when_idle(tiny_server):
    tiny_server.settled()
    processes, report = tiny_server.server.processes(), tiny_server.probe.control()
    cores = {}
    for name in ("verifier", "drafter"):
        threads = processes[name].threads()
        cores[name] = {core for thread in threads for core in psutil.Process(thread.id).cpu_affinity()}
        states = [
            Path(f"/proc/{processes[name].pid}/task/{thread.id}/stat").read_text().rpartition(")")[2].split()[0]
            for thread in threads
        ]
        assert states.count("R") <= 1  # Triton's heartbeat may be awake
    if len(processes["tritonserver"].cpu_affinity()) > 1:
        assert cores["verifier"].isdisjoint(cores["drafter"])
        assert report.drafter.device == f"cpu:{','.join(map(str, sorted(cores['drafter'])))}"
