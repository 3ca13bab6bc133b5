"""Reads LoRA adapters in PEFT's format, and checks their configs."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from minedraft.checkpoints.files import read_json, reason_of
from minedraft.checkpoints.hub import fetch_files
from minedraft.errors import StartupError
from minedraft.settings import WorkerSettings

_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With any of these set, PEFT computes something other than scale * B * A * x.
_UNSUPPORTED_OPTIONS = """
    use_dora use_qalora use_bdlora lora_bias modules_to_save trainable_token_indices layer_replication
    alora_invocation_tokens arrow_config kasa_config ensure_weight_tying
"""
# With these values of `init_lora_weights`, PEFT changes the base model's weights when it loads the adapter.
_CHANGES_THE_BASE = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")


class _Config(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None


@dataclass(frozen=True)
class Adapter:
    """An adapter whose config has been checked."""

    name: str
    folder: Path
    config: _Config

    @property
    def weight_file(self) -> Path | None:
        return next((self.folder / name for name in _WEIGHT_FILES if (self.folder / name).is_file()), None)

    def read_tensors(self) -> dict[str, Any]:
        import torch
        from safetensors.torch import load_file

        if (file := self.weight_file) is None:
            raise self.refusal(f"'{self.folder}' has no {' or '.join(_WEIGHT_FILES)}")
        try:
            return dict(load_file(file) if file.suffix != ".bin" else torch.load(file, "cpu", weights_only=True))
        except Exception as error:  # each file format raises its own types
            raise self.refusal(f"'{file}' cannot be read ({reason_of(error)})") from error

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """`target` is the path of a layer, or of a parameter that is in the config's `target_parameters`."""
        config = self.config
        if any(f".{target}.weight".endswith(f".{each}") for each in config.target_parameters or ()):
            target += ".weight"
        rank = _by_pattern(config.rank_pattern, target, config.r)
        alpha = _by_pattern(config.alpha_pattern, target, config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def refusal(self, reason: str) -> StartupError:
        return _refusal(self.name, reason)


def read_adapters(settings: WorkerSettings, *, weights: bool = True) -> list[Adapter]:
    """Fetches a worker's adapters and checks their configs. With `weights=False` no weights are downloaded."""
    return [_read_adapter(name, source, settings, weights) for name, source in settings.lora_modules.items()]


def _read_adapter(name: str, source: str, settings: WorkerSettings, weights: bool) -> Adapter:
    try:
        folder = fetch_files(source, _CONFIG_FILE, _WEIGHT_FILES if weights else (), settings.download_dir)
        given = read_json(folder / _CONFIG_FILE)
    except StartupError as error:
        raise StartupError(f"Cannot serve the adapter '{name}'. {error}") from None
    if given.get("peft_type", "LORA") != "LORA":
        raise _refusal(name, f"its peft_type is {given['peft_type']}, not LORA")
    for option in filter(given.get, _UNSUPPORTED_OPTIONS.split()):
        raise _refusal(name, f"it sets {option}, which is not supported. Merge it into the weights, and serve those")
    if given.get("bias", "none") != "none":
        raise _refusal(name, f"its bias is {given['bias']}, and adapters with biases are not supported")
    if (start := str(given.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise _refusal(name, f"its init_lora_weights is {start}, which changes the base model. Convert it with PEFT")
    try:
        config = msgspec.convert(given, _Config)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            _by_pattern({pattern: 0}, "", 0)
    except (msgspec.ValidationError, re.error) as error:
        raise _refusal(name, f"its {_CONFIG_FILE} is not valid ({str(error).replace('$.', '')})") from None
    ranks = [config.r, *(config.rank_pattern or {}).values()]
    if min(ranks) < 1 or not all(map(math.isfinite, [config.lora_alpha, *(config.alpha_pattern or {}).values()])):
        raise _refusal(name, "its ranks must be positive, and its alphas finite")
    if settings.max_lora_rank and max(ranks) > settings.max_lora_rank:
        raise _refusal(name, f"its rank is {max(ranks)}, and --max-lora-rank is {settings.max_lora_rank}")
    return Adapter(name, folder, config)


def _refusal(name: str, reason: str) -> StartupError:
    return StartupError(f"Cannot serve the adapter '{name}': {reason}.")


def _by_pattern(patterns: dict[str, Any] | None, layer: str, default: Any) -> Any:
    """As in PEFT, the first pattern that matches the end of the layer's path gives the value."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", layer)), default)
