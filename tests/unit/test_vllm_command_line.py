"""`minedraft serve` and `export` with vLLM's command lines and config files, up to the settings that they give."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from minedraft.cli import serve
from minedraft.cli.main import build_parser, main
from minedraft.cli.serving_flags import serving_deployment
from minedraft.errors import StartupError
from minedraft.launch.addresses import Addresses
from minedraft.launch.preflight import resolve
from minedraft.launch.repository import read_config
from minedraft.launch.sampling_defaults import with_sampling_defaults
from minedraft.runtime.loader import load_model
from minedraft.settings import EngineSettings, WorkerSettings, from_parameters
from minedraft.workers.verifier import VerifierWorker
from support import models
from support.engines import Harness
from support.oracle import Oracle

PARSER = build_parser()


def parsed(line):
    return PARSER.parse_args(["serve", *shlex.split(line)])


def settings(line):
    arguments = parsed(line)
    serve.apply_form(arguments)
    return serving_deployment(arguments)


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parsed(line)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "openai_port", "triton", "generation_config"),
    [
        ("M", 8000, Addresses("127.0.0.1", 0, 0, 0), "auto"),
        ("M --host 0.0.0.0 --port 81 --grpc-port 8001", 81, Addresses("127.0.0.1", 0, 8001, 0), "auto"),
        ("--model M --port 8000 --triton-host ::1 --generation-config vllm", 8000, Addresses("::1", 0, 0, 0), "vllm"),
        ("--model M --host 0.0.0.0", None, Addresses("0.0.0.0", 8000, 8001, 8002), None),
        ("--openai-port 9000", 9000, Addresses("127.0.0.1", 8000, 8001, 8002), None),
    ],
)
def test_only_vllms_form_changes_the_addresses_and_the_sampling_defaults(line, openai_port, triton, generation_config):
    arguments = parsed(line)
    assert serve.apply_form(arguments) == triton
    assert (arguments.openai_port, arguments.generation_config) == (openai_port, generation_config)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("M --max_model_len=8k", "max_model_len", 8000),
        ("M --max-model-len 8K", "max_model_len", 8192),
        ("M --max-model-len 25.6k", "max_model_len", 25600),
        ("--max-model-len -1 M", "max_model_len", None),
        ("M --dtype half", "dtype", "float16"),
        ("M --dtype float", "dtype", "float32"),
        ("M --enforce-eager --no-enforce-eager", "enforce_eager", False),
        ("M --served-model-name a b", "served_model_name", ["a", "b"]),
        ("M --api-key a b", "api_key", ["a", "b"]),
        ("M --num-gpu-blocks-override 9", "num_kv_blocks", 9),
        ("M -k3", "num_speculative_tokens", 3),
        ("--trust-remote-code -O3 --swap-space 4 M", "model_tag", "M"),
        (
            "M --spec-method mtp -sc.num_speculative_tokens=2",
            "speculative_config",
            {"method": "mtp", "num_speculative_tokens": 2},
        ),
        (
            """M --hf-overrides '{"a": 1}' --hf_overrides.b.c_d false --hf-overrides.e+ x,y""",
            "hf_overrides",
            {"a": 1, "b": {"c_d": False}, "e": ["x", "y"]},
        ),
    ],
)
def test_vllms_spellings_and_value_forms(line, name, value):
    assert getattr(parsed(line), name) == value


def test_a_prompt_that_looks_like_a_flag_is_left_alone():
    assert PARSER.parse_args(["generate", "--a_b.c=d e", "--max_tokens", "3"]).prompt == "--a_b.c=d e"


def test_a_flag_that_changes_nothing_is_accepted_and_named_unless_it_asks_for_what_is_always_done():
    always = "--enable-auto-tool-choice --enable-chunked-prefill --kv-cache-dtype auto --max-logprobs 20 -pp 1 -dp 1"
    assert parsed(f"M {always} --disable-log-requests --no-enable-eplb").notes == []
    notes = parsed("M --tool-call-parser hermes --cudagraph-capture-sizes 1 2 4 -cc.mode 3 --trust-remote-code").notes
    named = ["--tool-call-parser", "--cudagraph-capture-sizes", "--compilation-config", "--trust-remote-code"]
    assert [note.partition(" has no effect")[0] for note in notes] == named


def test_every_flag_that_asks_for_something_missing_is_refused_at_once_with_an_alternative(capsys):
    lines = refusal("M --kv-cache-dtype fp8 -pp 2 --max-logprobs 21 --uds s --max-model-length 9", capsys).splitlines()
    expected = [
        ("--kv-cache-dtype fp8", "--max-model-len"),
        ("--pipeline-parallel-size 2", "--tensor-parallel-size"),
        ("--max-logprobs 21", "at most 20"),
        ("--uds", "--port"),
        ("--max-model-length", "Did you mean --max-model-len?"),
    ]
    for line, (flag, advice) in zip(lines, expected, strict=True):
        assert f"{flag} is not supported." in line and advice in line


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path, encoding, newline):
    lines = [
        *("model: M", "port: 81", "max_model_len: 8k", "enable-prefix-caching: false", "async-scheduling: true"),
        *("allowed-origins: [a, b]", "speculative-config:", "  method: ngram", "served-model-name: [é, two]"),
    ]
    (file := tmp_path / "serve.yaml").write_bytes(newline.join(lines).encode(encoding))
    found = parsed(f"N --port 82 --config {file} --speculative-config.prompt_lookup_max 3")
    assert (found.model_tag, found.port, found.max_model_len, found.enable_prefix_caching) == ("N", 82, 8000, False)
    assert (found.allowed_origins, found.served_model_name) == (["a", "b"], ["é", "two"])
    assert found.speculative_config == {"method": "ngram", "prompt_lookup_max": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "serve.yaml"),
        ("", "must map the names of flags to values"),
        ("port: 1\n\tmodel: M", "line 2 is not valid YAML"),
        ("enforce-eager: 3", "enforce-eager must be true or false"),
        ("config: other.yaml", "names another file"),
        ("kv_cache_dtype: fp8", "--kv-cache-dtype fp8 is not supported"),
        ("port: high", "--port: invalid int value"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "serve.yaml").write_text(text)
    assert message in refusal(f"--config {tmp_path / 'serve.yaml'}", capsys)


@pytest.mark.parametrize(
    ("source", "overrides", "defaults", "limit"),
    [
        ("auto", {}, {"temperature": 0.6, "top_p": 0.95, "max_tokens": 50}, None),
        ("auto", {"top_p": 1, "max_new_tokens": 9}, {"temperature": 0.6, "top_p": 1, "max_tokens": 9}, 9),
        ("folder", {"top_p": None}, {"temperature": 0.6, "max_tokens": 50}, 50),
        ("vllm", {"top_k": 3}, {"top_k": 3}, None),
    ],
)
def test_sampling_defaults_follow_vllms_rules(tmp_path, source, overrides, defaults, limit):
    stored = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "max_new_tokens": 50, "eos_token_id": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    engine = with_sampling_defaults(EngineSettings(), source.replace("folder", str(tmp_path)), overrides, tmp_path)
    assert (engine.default_sampling, engine.max_output_tokens) == (defaults, limit)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--override-generation-config.temperature -1", "In --override-generation-config, temperature"),
        ("--override-generation-config.num_beams 2", "cannot set num_beams"),
        ("--generation-config nowhere", "must be auto, vllm or a folder"),
        ("--chat-template missing.jinja", "is not a file that exists or Jinja source"),
        ("--chat-template '{% if %}'", "template"),
        ("--tokenizer ./nowhere", "nowhere"),
        ("--quantization awq", "which is not quantised"),
        ("--port 1 --openai-port 2", "Give only one"),
        ("--triton-model-name a/b", "--triton-model-name must be"),
    ],
)
def test_bad_values_are_refused_before_a_server_starts(tiny_folders, flags, message):
    with pytest.raises(StartupError, match=message):
        resolve(settings(f"{tiny_folders[0]} {flags}"))


@pytest.mark.slow
def test_yarn_in_the_overrides_extends_the_context_as_in_vllm(tmp_path):
    model = models.tiny_model(models.tiny_config(max_position_embeddings=40))
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e6}
    line = f"{models.save(model, tmp_path)} --hf-overrides '{json.dumps({'rope_parameters': rope})}' --max-model-len"
    with pytest.raises(StartupError, match="beyond the 128 positions"):
        resolve(settings(f"{line} 129"))
    verifier = VerifierWorker(load_model(resolve(settings(f"{line} 128 --target-device cpu")).verifier))
    prompt = list(range(10, 110))
    (answer,) = Harness(verifier).generate_all([prompt], max_tokens=8, ignore_eos=True)
    model.config.rope_parameters = rope
    assert answer.ids == Oracle(models.save(model, tmp_path / "extended")).greedy(prompt, 8)


def test_a_head_in_the_speculators_format_is_served_with_the_target_that_it_names(tiny_folders, tmp_path):
    config = {"verifier": {"name_or_path": tiny_folders[0]}, "proposal_methods": [{"speculative_tokens": 3}]}
    (tmp_path / "config.json").write_text(json.dumps({"speculators_config": config}))
    found = settings(str(tmp_path))
    assert (found.verifier.model, found.drafter.model) == (tiny_folders[0], str(tmp_path))
    assert (found.engine.served_model_name, found.engine.num_speculative_tokens) == (str(tmp_path), 3)
    assert settings(f"{tmp_path} -k 2").engine.num_speculative_tokens == 2
    (tmp_path / "config.json").write_text(json.dumps({"speculators_config": {"verifier": {}}}))
    with pytest.raises(StartupError, match="names no usable target"):
        settings(str(tmp_path))


def test_export_takes_the_model_json_of_tritons_vllm_backend_and_adds_to_a_repository(tiny_folders, tmp_path, capsys):
    values = {"model": tiny_folders[0], "disable_log_requests": "true", "gpu_memory_utilization": 0.5}
    values |= {"enforce_eager": True, "disable_log_stats": False, "speculative_config": {"method": "ngram"}}
    (version := tmp_path / "old" / "writer" / "1").mkdir(parents=True)
    (version / "model.json").write_text(json.dumps(values))
    repository = tmp_path / "models"
    for file in (version / "model.json", shutil.copy(version / "model.json", tmp_path)):
        assert main(["export", str(repository), "--model-json", str(file)]) == 0
    configs = {path.parent.name: read_config(path) for path in Path(repository).glob("*/config.pbtxt")}
    roles = ("", "_verifier", "_drafter", "_oneshot", "_preprocess", "_ensemble", "_reloader")
    assert {name: config.name for name, config in configs.items()} == {
        name + role: name + role for name in ("writer", "vllm_model") for role in roles
    }
    parameters = {name: value.string_value for name, value in configs["writer_verifier"].parameters.items()}
    verifier = from_parameters(WorkerSettings, parameters)
    assert (verifier.model, verifier.gpu_memory_utilization, verifier.enforce_eager) == (tiny_folders[0], 0.5, True)
    assert main(["export", str(repository), "--model-json", str(version / "model.json")]) == 1
    assert "exists. Remove it" in capsys.readouterr().err
