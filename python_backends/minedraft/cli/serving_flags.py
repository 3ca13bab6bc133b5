"""The flags that `serve`, `export` and `check` have beyond a deployment's: mostly vLLM's, for handling requests."""

import argparse
import os
from typing import Any, get_args

from minedraft.checkpoints.files import read_json
from minedraft.checkpoints.hub import fetch, is_local
from minedraft.cli.common import json_object, report
from minedraft.cli.deployment import add_deployment_arguments, deployment_from
from minedraft.cli.lora import add_lora_arguments, lora_modules
from minedraft.errors import MineDraftError, StartupError
from minedraft.prompt_files.text import decode, read_bytes
from minedraft.settings import Deployment, SchedulingPolicyName


def add_serving_arguments(parser: argparse.ArgumentParser, *, several_names: bool = False) -> None:
    """Adds these flags and the deployment's. With --config, the parser also judges the rest of vLLM's flags."""
    parser.add_argument(
        "--config",
        "--model-json",
        metavar="FILE",
        help="read flags from a YAML file as vLLM does, or from vllm_backend's model.json; the command line wins",
    )
    add_deployment_arguments(parser, several_names=several_names)
    add_lora_arguments(parser)
    add = parser.add_argument_group("requests").add_argument
    add("--tokenizer", help="the Hugging Face id or folder of the tokenizer (default: the target's)")
    add("--tokenizer-revision", help="its branch, tag or commit")
    add(
        "--chat-template",
        type=_chat_template,
        metavar="TEMPLATE",
        help="a file, Jinja source, or the name of one of the tokenizer's templates (default: the tokenizer's)",
    )
    add(
        "--default-chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="defaults for the chat template's variables, such as enable_thinking",
    )
    add(
        "--generation-config",
        metavar="SOURCE",
        help="where the sampling defaults come from: auto (the target's generation_config.json), a folder that has "
        "such a file, or vllm for none (default: auto for `serve MODEL`, otherwise vllm)",
    )
    add(
        "--override-generation-config",
        type=json_object,
        default={},
        metavar="JSON",
        help="sampling defaults that replace those; max_new_tokens also limits every request",
    )
    add("--seed", dest="engine_seed", type=int, metavar="N", help="seeds the requests that bring no seed")
    add(
        "--scheduling-policy",
        choices=get_args(SchedulingPolicyName),
        help="admit requests in order of arrival, or by their priority first (default: fcfs)",
    )
    add = parser.add_argument_group("downloads").add_argument
    add("--download-dir", metavar="DIR", help="where models are stored (default: Hugging Face's cache)")
    add("--hf-token", nargs="?", metavar="TOKEN", help="the token for gated models (default: $HF_TOKEN, or the login)")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="the target model: a Hugging Face id or a folder")


def serving_deployment(arguments: argparse.Namespace, **options: Any) -> Deployment:
    """Builds the deployment, and prints the notes about flags that have no effect."""
    for note in arguments.notes:
        report(note)
    if arguments.hf_token:
        os.environ["HF_TOKEN"] = arguments.hf_token
    if arguments.download_dir:
        arguments.download_dir = os.path.abspath(os.path.expanduser(arguments.download_dir))
        try:
            os.makedirs(arguments.download_dir, exist_ok=True)
        except OSError as error:
            raise StartupError(f"Cannot use --download-dir '{arguments.download_dir}': {error.strerror}.") from None
    if getattr(arguments, "model_tag", None):
        arguments.model = arguments.model_tag
        _replace_head_by_its_target(arguments)
    if arguments.tokenizer_revision and not arguments.tokenizer:
        arguments.tokenizer = arguments.model
    adapters = lora_modules(arguments)
    if arguments.enable_lora and not adapters:
        report("--enable-lora has no effect: adapters are loaded only at the start, from --lora-modules")
    return deployment_from(argparse.Namespace(**vars(arguments) | {"lora_modules": adapters}), **options)


def _replace_head_by_its_target(arguments: argparse.Namespace) -> None:
    """As in vLLM, a MODEL that is a head in the speculators format drafts for the target that its config names."""
    head = arguments.model
    folder = fetch(head, arguments.revision, weights=False, cache=arguments.download_dir)
    if not (config := read_json(folder / "config.json").get("speculators_config")):
        return
    advice = f"Serve its target, with --draft-model {head}."
    try:
        target, k = config["verifier"]["name_or_path"], config["proposal_methods"][0]["speculative_tokens"]
    except (LookupError, TypeError):
        target = None
    # A download must not choose which local folder is served.
    if not target or not isinstance(target, str) or (is_local(target) and not is_local(head)):
        raise StartupError(f"'{head}' is a draft head whose config.json names no usable target. {advice}")
    report(f"{head} is a draft head; its target is {target}")
    own = {"model": head, "revision": arguments.revision}
    defaults = {"num_speculative_tokens": k} if arguments.num_speculative_tokens is None else {}
    arguments.speculative_config = defaults | arguments.speculative_config | own
    arguments.served_model_name = arguments.served_model_name or head
    arguments.model, arguments.revision = target, None


def _chat_template(value: str) -> str:
    """Returns the file's text. Any other value is Jinja source or a template's name, which the tokenizer resolves."""
    path = os.path.expanduser(value)
    if "{" in value or not os.path.exists(path):
        return value
    try:
        text = decode(read_bytes(path))
    except MineDraftError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"Cannot read '{value}': {error}") from None
    if "{" not in text:
        raise argparse.ArgumentTypeError(f"'{value}' is not a Jinja template")
    return text
