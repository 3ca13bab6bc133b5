"""The settings that flags give for GPUs and drafters, KV pool sizes on GPUs, and the files in deploy/."""

import json
import re
from pathlib import Path

import pytest
import transformers
import yaml
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import read_architecture
from minedraft.checkpoints.workers import neighbour_footprint
from minedraft.cli import deployment as deployment_module
from minedraft.cli.main import build_parser, main
from minedraft.errors import StartupError
from minedraft.launch.preflight import resolve
from minedraft.settings import WorkerSettings, from_parameters
from support import heads, models
from support.servers import deployment

DEPLOY = Path(__file__).parents[2] / "deploy"
GB = 10**9


@pytest.fixture(scope="module")
def four_heads(tmp_path_factory):
    return models.save(models.tiny_model(models.tiny_config(num_key_value_heads=4)), tmp_path_factory.mktemp("model"))


def exported(folder, *flags):
    """Runs `minedraft export`. Returns each model's instance kind, GPUs and parameters, by its name."""
    assert main(["export", str(folder), *map(str, flags)]) == 0
    found = {}
    for path in folder.glob("*/config.pbtxt"):
        config = text_format.Parse(path.read_text(), model_config_pb2.ModelConfig())
        for group in config.instance_group:
            assert len(config.instance_group) == group.count == 1
            parameters = {name: value.string_value for name, value in config.parameters.items()}
            found[config.name] = group.Kind.Name(group.kind), list(group.gpus), parameters
    return found


@pytest.mark.parametrize(
    ("gpus", "flags", "verifier", "drafter", "shared"),
    [
        (1, "", ("KIND_GPU", [0], None), ("KIND_GPU", [0]), True),
        (1, "--draft-device cpu", ("KIND_GPU", [0], None), ("KIND_CPU", []), False),
        (2, "", ("KIND_GPU", [0], None), ("KIND_GPU", [1]), False),
        (2, "--tensor-parallel-size 2", ("KIND_MODEL", [], "cuda:0,1"), ("KIND_GPU", [1]), True),
        (5, "--tensor-parallel-size 4", ("KIND_MODEL", [], "cuda:0,1,2,3"), ("KIND_GPU", [4]), False),
        (5, "-tp 4 --draft-device cuda:0", ("KIND_MODEL", [], "cuda:1,2,3,4"), ("KIND_GPU", [0]), False),
        (
            0,
            "--target-device cuda:0-3 --draft-device cuda:4",
            ("KIND_MODEL", [], "cuda:0,1,2,3"),
            ("KIND_GPU", [4]),
            False,
        ),
    ],
)
def test_an_export_puts_each_model_on_the_right_devices(
    tmp_path, monkeypatch, four_heads, gpus, flags, verifier, drafter, shared
):
    monkeypatch.setattr(deployment_module, "gpu_count", lambda: gpus)
    found = exported(tmp_path, "--model", four_heads, "--draft-model", four_heads, *flags.split())
    assert (*found["verifier"][:2], found["verifier"][2].get("device")) == verifier and found["drafter"][:2] == drafter
    assert all(found[name][0] == "KIND_CPU" for name in ("orchestrator", "oneshot", "preprocess"))
    target, draft = (from_parameters(WorkerSettings, found[name][2]) for name in ("verifier", "drafter"))
    assert target.tensor_parallel_size == (verifier[2] or "").count(",") + 1 and draft.tensor_parallel_size == 1
    on_host = {found[name][2]["FORCE_CPU_ONLY_INPUT_TENSORS"] for name in ("verifier", "drafter")}
    assert on_host == {"yes" if "cpu" in flags else "no"}
    for settings, drafting in ((target, False), (draft, True)):
        assert bool(neighbour_footprint(settings, (drafter[1] or [0])[0], drafting=drafting)) == shared


def test_the_gpu_settings_reach_both_workers(tmp_path, four_heads):
    flags = "--target-device cuda:0 --draft-device cuda:1 --transport host --enforce-eager"
    flags += " --gpu-memory-utilization 0.5 --max-num-seqs 9"
    found = exported(tmp_path, "--model", four_heads, "--draft-model", four_heads, *flags.split())
    for name in ("verifier", "drafter"):
        own = from_parameters(WorkerSettings, found[name][2])
        assert (own.transport, own.enforce_eager, own.gpu_memory_utilization, own.max_num_seqs) == (
            "host",
            True,
            0.5,
            9,
        )
        assert found[name][2]["FORCE_CPU_ONLY_INPUT_TENSORS"] == "yes"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            f"--model {models.SMALL} --target-device cpu -tp 2",
            "9 attention heads and 3 KV heads do not both divide by 2; choose from 1, 3, 9",
        ),
        (
            f"--model {models.MEDIUM} --target-device cuda:0-3",
            "15 attention heads and 5 KV heads do not both divide by 4",
        ),
        ("--target-device cuda:0,1 -tp 4", "size of 4 needs that many GPUs, and 'cuda:0,1' names 2"),
        ("--draft-device cuda:0,1", "the drafter runs on one"),
        ("--gpu-memory-utilization 1.5", "gpu_memory_utilization"),
        ("--draft-model ngram --draft-device cuda:0", "ngram method runs on the CPU"),
        ('--speculative-config {"method":"eagle3"}', "the eagle3 method needs a model"),
        ('--speculative-config {"method":"ngram","model":"x"}', "ngram method has no model"),
        ('--speculative-config {"method":"ngram","prompt_lookup_min":5,"prompt_lookup_max":2}', "cannot exceed"),
        ('--speculative-config {"rejection_sample_method":"synthetic"}', "is not supported"),
    ],
)
def test_bad_flags_are_refused_with_the_reason(flags, message):
    with pytest.raises(StartupError, match=message):
        resolve(deployment(*flags.split()))


@pytest.mark.parametrize(
    ("family", "changes", "flags", "message"),
    [
        ("phi3", {}, "-tp 2", "no plan that splits the attention of 'phi3' by head"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "-tp 2", "its hqq weights cannot be split"),
        ("qwen3_next", {}, '--speculative-config {"method":"mtp"}', "recurrent layers of another kind than Qwen3.5's"),
    ],
)
def test_a_model_that_does_not_support_the_flags_is_refused(tmp_path, family, changes, flags, message):
    models.tiny_config(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=message):
        resolve(deployment("--model", tmp_path, "--target-device", "cpu", *flags.split()))


def test_the_method_and_a_block_drafters_k_come_from_the_checkpoint(tmp_path):
    case = heads.build("dspark", tmp_path)
    flags = "--model", case.target, "--draft-model", case.head
    found = resolve(deployment(*flags))
    assert (found.drafter.method, found.engine.num_speculative_tokens) == ("dspark", 4)
    assert (found.verifier.partner.model, found.drafter.partner.model) == (case.head, case.target)
    assert resolve(deployment(*flags, "-k", 2)).engine.num_speculative_tokens == 2
    with pytest.raises(StartupError, match="'ahead' cannot suit dspark"):
        resolve(deployment(*flags, "--mode", "ahead"))


@pytest.mark.parametrize(
    ("config", "method", "model"),
    [
        ({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 1}, "ngram", "ngram"),
        ({"model": "[ngram]", "prompt_lookup_min": 9}, "ngram", "ngram"),
        ({"method": "glm4_moe_mtp", "num_speculative_tokens": 1}, "mtp", "a/target"),
        (
            {"method": "eagle3", "model": "a/head", "draft_tensor_parallel_size": 2, "enforce_eager": True},
            "eagle3",
            "a/head",
        ),
    ],
)
def test_vllms_speculative_config_works_as_written(config, method, model):
    drafter = deployment("--model", "a/target", "--speculative-config", json.dumps(config)).drafter
    assert (drafter.method, drafter.model, drafter.enforce_eager) == (method, model, "enforce_eager" in config)


@pytest.fixture
def eight_billion(tmp_path):
    transformers.Qwen3Config(
        num_hidden_layers=36, num_key_value_heads=8, max_position_embeddings=40960, dtype="bfloat16"
    ).save_pretrained(tmp_path)
    return WorkerSettings(model="8B", device="cuda:0"), read_architecture("8B", tmp_path, {})


def test_a_gpus_pool_takes_what_is_free_within_the_utilisation(eight_billion):
    settings, architecture = eight_billion
    token = sizing.token_bytes(settings, architecture)
    assert token == 2 * 36 * 8 * 128 * 2
    room = sizing.gpu_cache_bytes(settings, sizing.GpuMemory(80 * GB, 50 * GB, 16 * GB, 2 * GB), token, None)
    assert room == pytest.approx(40 * GB)  # another program holds 14 GB
    assert sizing.size_cache(settings, architecture, room, drafting=False).num_blocks == room // (16 * token)


@pytest.mark.parametrize("first", [0, 1])
def test_two_workers_on_one_gpu_get_equal_pools_whichever_is_first(eight_billion, first):
    workers = [sizing.Footprint(16 * GB, 147_456), sizing.Footprint(GB, 114_688)]
    free, tokens = 80 * GB - 17 * GB, []
    for index in (first, 1 - first):
        own = workers[index]
        room = sizing.gpu_cache_bytes(
            eight_billion[0], sizing.GpuMemory(80 * GB, free, own.weight_bytes, GB), own.token_bytes, workers[1 - index]
        )
        free, tokens = free - room, [*tokens, room / own.token_bytes]
    assert tokens[0] == pytest.approx(tokens[1]) and 8 * GB + 2 * GB < free < 13 * GB


def test_what_does_not_fit_is_reported_with_the_numbers(eight_billion):
    settings, architecture = eight_billion
    with pytest.raises(StartupError, match=r"take 16.4 GB, and it may use 14.4 GB \(15.5 GB of 16.0 GB is free"):
        sizing.check_weights_fit(settings, "cuda:0", 16.4 * GB, 15.5 * GB, 16 * GB)
    long = WorkerSettings(model="8B", device="cuda:0", max_model_len=40960)
    with pytest.raises(StartupError, match=r"needs 6.0 GB and 2.0 GB is free.*--gpu-memory-utilization"):
        sizing.size_cache(long, architecture, 2 * GB, drafting=False)


def test_the_dockerfile_and_the_manifests_use_valid_flags_and_matching_ports():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    program, *entry = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    workload, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = build_parser().parse_args(entry + container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert program == "minedraft" and ports == {
        "http": flags.http_port,
        "grpc": flags.grpc_port,
        "metrics": flags.metrics_port,
        "openai": flags.openai_port,
    }
    assert flags.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    probe = build_parser().parse_args(container["readinessProbe"]["exec"]["command"][1:])
    assert probe.url.endswith(f":{flags.http_port}") and probe.metrics_url.endswith(f":{flags.metrics_port}")
    assert {port["targetPort"] for port in service["spec"]["ports"]} == set(ports)
    assert 'ENV NVIDIA_REQUIRE_CUDA="cuda>=13.0"' in dockerfile and "driver 580" in dockerfile
    assert re.search(r"^USER (\d+)", dockerfile, re.MULTILINE)[1] == str(pod["securityContext"]["runAsUser"]) != "0"
