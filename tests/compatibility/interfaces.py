"""Describes the public interfaces as JSON. The release and the present code both run this file."""

import argparse
import contextlib
import dataclasses
import inspect
import json
import os
import typing
import urllib.request
from unittest import mock

from google.protobuf import text_format
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import model_config_pb2

import minedraft_client
from minedraft.cli.main import build_parser, main

# A flag's type is described by what it makes of these.
_FLAG_VALUES = ("3", "0", "-1", "0.5", "1,2", "plain,auto", '{"a": 1}')
# Together they have every flag that describes a deployment. TARGET and DRAFTER stand for folders.
EXPORT_FLAGS = {
    "defaults": "--target-device cpu",
    "draft model": "--draft-model DRAFTER --target-device cpu:0 --draft-device cpu:0 --dtype float16 --draft-dtype int8"
    " --mode ahead -k 2 --extra-draft-tokens 1 --served-model-name tiny --max-num-seqs 6 --max-num-batched-tokens 96"
    " --max-model-len 128 --block-size 8 --num-kv-blocks 70 --draft-num-kv-blocks 80 --no-enable-prefix-caching"
    " --max-queued-requests 9 --max-queued-tokens 900 --request-timeout 33 --worker-timeout 44 --max-prompt-bytes 5000",
    "GPUs": "--draft-model DRAFTER --target-device cuda:0 --draft-device cuda:1 -tp 1 --rank-python python3"
    ' --gpu-memory-utilization 0.5 --enforce-eager --transport host --revision v1 --hf-overrides {"rms_norm_eps":0.1}',
    "ngram": '--target-device cpu --speculative-config {"method":"ngram","prompt_lookup_max":3}',
}
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
# The bias makes the answer the same on any model.
_ONE_TOKEN = {"model": "tiny", "max_tokens": 1, "temperature": 0, "logit_bias": {"70": 100}}
# For each route of the gateway: a path, and the body of a POST.
ROUTES = {
    "POST /v1/chat/completions": ("/v1/chat/completions", _CHAT | _ONE_TOKEN),
    "POST /v1/completions": ("/v1/completions", {"prompt": "Hi", "logprobs": 0, **_ONE_TOKEN}),
    "GET /v1/models": ("/v1/models", None),
    "GET /v1/models/{name}": ("/v1/models/tiny", None),
    "GET /health": ("/health", None),
}
# The values of other labels depend on the deployment or on its traffic.
_FIXED_LABELS = ("le", "worker", "mode", "batch", "reason", "finished_reason", "engine", "model", "version")
_SPECIAL_METHODS = {
    f"__{name}__" for name in ("init", "iter", "next", "enter", "exit", "aiter", "anext", "aenter", "aexit")
}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def commands():
    """For each command, its flags by each spelling, and its positional arguments by number."""
    with mock.patch.dict(os.environ, MINEDRAFT_API_KEY="$MINEDRAFT_API_KEY"):
        parser = build_parser()
    (subparsers,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    described = {"minedraft": {flag: {} for action in parser._actions for flag in action.option_strings}}
    for name, command in subparsers.choices.items():
        positionals = [action for action in command._actions if not action.option_strings]
        actions = {f"argument {number}": action for number, action in enumerate(positionals, 1)}
        actions |= {flag: action for action in command._actions for flag in action.option_strings}
        described[name] = {key: _argument(action) for key, action in actions.items()}
    return json.loads(json.dumps(described, default=str))


def _argument(action):
    described = {"action": type(action).__name__.strip("_"), "default": action.default, "required": action.required}
    if action.nargs is not None:
        described["nargs"] = action.nargs
    if action.choices:
        described["choices"] = dict.fromkeys(action.choices, True)
    elif action.nargs != 0:
        described["parses"] = {}
        for text in _FLAG_VALUES:
            with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
                described["parses"][text] = (action.type or str)(text)
    return described


def exported_settings(flags, target, drafter, folder):
    """The parameters and instance group that `minedraft export` writes for each model."""
    words = [drafter if word == "DRAFTER" else word for word in flags.split()]
    assert main(["export", str(folder), "--model", target, *words]) == 0
    return {
        name: {
            "instances": [[group.Kind.Name(group.kind), *group.gpus] for group in config.instance_group],
            "parameters": {
                key: _json_or_text(value.string_value.replace(target, "TARGET").replace(drafter, "DRAFTER"))
                for key, value in sorted(config.parameters.items())
            },
        }
        for name, config in _configs(folder).items()
        if config.parameters
    }


def _json_or_text(text):
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def tensors(repository):
    """For each model of a repository: its tensors, and whether it streams."""
    described = {}
    for name, config in _configs(repository).items():
        model = described[name] = {"decoupled": config.model_transaction_policy.decoupled}
        model["max_batch_size"] = config.max_batch_size
        for tensor in config.input:
            model[f"input {tensor.name}"] = {**_tensor(tensor), "required": not tensor.optional}
        for tensor in config.output:
            model[f"output {tensor.name}"] = _tensor(tensor)
    return described


def _tensor(tensor):
    return {"type": model_config_pb2.DataType.Name(tensor.data_type), "dims": list(tensor.dims)}


def _configs(repository):
    return {
        path.parent.name: text_format.Parse(path.read_text(), model_config_pb2.ModelConfig())
        for path in sorted(repository.glob("*/config.pbtxt"))
    }


def client_exports():
    """For each export of `minedraft_client`: its base classes, fields, properties and methods."""
    described = {}
    for name in minedraft_client.__all__:
        export = getattr(minedraft_client, name)
        members = described[name] = {}
        if not inspect.isclass(export) or typing.get_origin(export):  # a type alias
            continue
        members["bases"] = {base.__name__: True for base in export.__mro__[1:] if not base.__name__.startswith("_")}
        if dataclasses.is_dataclass(export) or typing.is_typeddict(export):
            members["fields"] = dict.fromkeys(export.__annotations__, True)
        for key, member in inspect.getmembers(export):
            if key.startswith("_") and key not in _SPECIAL_METHODS:
                continue
            if key == "__init__" and name.endswith("Stream"):  # only a client makes streams
                continue
            if isinstance(member, property):
                members[key] = "property"
            elif inspect.isfunction(member) or inspect.ismethod(member):
                members[key] = {"async": inspect.iscoroutinefunction(member), "parameters": _parameters(member)}
    return described


def _parameters(function):
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
            continue
        empty = parameter.default is parameter.empty
        described[name] = {"required": True} if empty else {"default": repr(parameter.default)}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            described[name]["position"] = position
    return described


def routes(gateway_url):
    """Calls each route. Returns its status, and the type of each field of its answer."""
    described = {}
    for route, (path, body) in ROUTES.items():
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            gateway_url.removesuffix("/v1") + path, data, {"Content-Type": "application/json"}
        )
        with _OPENER.open(request, timeout=60) as response:
            described[route] = {"status": response.status, "body": _types(json.loads(response.read() or "null"))}
    return described


def _types(value):
    if isinstance(value, dict):
        return {key: _types(each) for key, each in value.items()}
    if isinstance(value, list):
        return {"[0]": _types(value[0])} if value else {}
    return type(value).__name__


def metrics(addresses):
    """For each of our series on a server's metrics page: its type, its labels, and their values if those are fixed."""
    with _OPENER.open(addresses.url("metrics") + "/metrics", timeout=60) as response:
        page = response.read().decode()
    # The parser renames counters that lack "_total", so the lines are handed to it without their types.
    lines = [line for line in page.splitlines() if not line.startswith("#")]
    types = dict(line.split()[2:] for line in page.splitlines() if line.startswith("# TYPE"))
    described = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name.startswith(("vllm:", "minedraft:")):
                kind = types.get(sample.name) or types[sample.name.rpartition("_")[0]]
                labels = described.setdefault(sample.name, {"type": kind, "labels": {}})["labels"]
                for label, value in sorted(sample.labels.items()):
                    labels.setdefault(label, {}).update({value: True} if label in _FIXED_LABELS else {})
    return dict(sorted(described.items()))
