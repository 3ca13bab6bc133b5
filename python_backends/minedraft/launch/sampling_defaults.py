"""Reads the sampling defaults from a generation_config.json and the user's overrides, by vLLM's rules."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from minedraft.checkpoints.files import read_json
from minedraft.engine.inputs.parameters import parse_parameters
from minedraft.errors import InvalidRequestError, StartupError
from minedraft.settings import EngineSettings

_FILE = "generation_config.json"
_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens"),
)


def with_sampling_defaults(
    engine: EngineSettings, source: str, overrides: Mapping[str, Any], model_folder: Path
) -> EngineSettings:
    """Sets `default_sampling` and `max_output_tokens`. `source` is the value of --generation-config."""
    if unknown := overrides.keys() - {*_KEYS, "do_sample"}:  # vLLM ignores do_sample too
        raise StartupError(f"--override-generation-config cannot set {min(unknown)}; it takes {', '.join(_KEYS)}.")
    file = (model_folder if source == "auto" else Path(source).expanduser()) / _FILE
    if source not in ("auto", "vllm") and not file.is_file():
        raise StartupError(f"--generation-config must be auto, vllm or a folder with a {_FILE}, not '{source}'.")
    stored = {} if source == "vllm" else {key: value for key, value in read_json(file).items() if key not in overrides}
    own = _validate(overrides, "--override-generation-config")
    defaults = _validate(stored, f"'{file}'", " --generation-config vllm ignores that file.") | own
    if not defaults:
        return engine
    # The checkpoint's length is only a default. One that the user chose is a limit too.
    limit = (own if source == "auto" else defaults).get("max_tokens")
    return replace(engine, default_sampling=defaults, max_output_tokens=limit)


def _validate(config: Mapping[str, Any], origin: str, advice: str = "") -> dict[str, Any]:
    """Returns the config's sampling values, as a request would name them."""
    values = {key.replace("_new_", "_"): config[key] for key in _KEYS if config.get(key) is not None}
    try:
        parameters = parse_parameters(values)
    except InvalidRequestError as error:
        problem = str(error).replace("max_tokens", "max_new_tokens")
        raise StartupError(f"In {origin}, {problem}.{advice}") from None
    return {name: getattr(parameters, name) for name in values}
