"""The release's routes, metrics and exported repositories, on real servers. tests/compatibility has the rest."""

from concurrent.futures import ThreadPoolExecutor

from compatibility import interfaces
from compatibility.models import HEAD_FOLDER, TARGET_FOLDER, save_model
from compatibility.stored import breaking_changes, copy_stored, read_reference
from minedraft.launch.addresses import Addresses
from minedraft.launch.installation import find_installation
from minedraft.launch.server import Server
from minedraft_client import Client


def test_every_gateway_route_answers_with_the_same_fields(gateway_url):
    assert breaking_changes(read_reference("server-1")["routes"], interfaces.routes(gateway_url)) == []


def test_every_metric_keeps_its_type_and_labels(tiny_server):
    tiny_server.settled()
    metrics = interfaces.metrics(tiny_server.server.addresses)
    assert breaking_changes(read_reference("server-1")["metrics"], metrics) == []


def test_an_export_with_a_draft_head_is_served(tmp_path):
    """Hidden states pass through the `features` tensors, and the export has a reloader."""
    target, reference = save_model("head_target", tmp_path / "target"), read_reference("heads-1")
    head = copy_stored("heads-1/eagle3", tmp_path / "head", {TARGET_FOLDER: target})
    repository = copy_stored("export-2", tmp_path / "models", {TARGET_FOLDER: target, HEAD_FOLDER: head})
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with Server(find_installation(), repository, Addresses(), print, flags) as server:
        server.wait_until_ready()
        with Client(server.addresses.url("grpc"), timeout=60) as client, ThreadPoolExecutor() as pool:

            def generate(prompt):
                return client.generate(prompt, temperature=0, max_tokens=24, ignore_eos=True)

            answers = list(pool.map(generate, reference["prompts"].values()))
    assert [answer.token_ids for answer in answers] == [each["ids"] for each in reference["answers"]["eagle3"]]
    assert sum(answer.accepted_tokens for answer in answers) > sum(answer.draft_tokens for answer in answers) / 2
