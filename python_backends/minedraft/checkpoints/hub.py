"""From a model's name to a local folder."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from minedraft.errors import StartupError

_SMALL_FILES = ["*.json", "merges.txt", "*.model", "*.jinja", "*.tiktoken", "mask_embedding.pt"]
# In order of preference. transformers reads the second kind without running its pickles.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]
_NO_CONFIG = "'{}' is not a transformers model: it has no config.json."


class _SlowProgress(tqdm):
    """Shows itself only once there is something to wait for."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "delay": 1})  # type: ignore[no-untyped-call]


def weight_files(folder: Path) -> list[Path]:
    return next((found for pattern in _WEIGHT_FILES if (found := sorted(folder.glob(pattern)))), [])


def is_local(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or os.path.isdir(model)


def fetch(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder that holds `model`. A local folder is only read, and needs no network."""
    folder = Path(model).expanduser().absolute() if is_local(model) else _download(model, revision, _SMALL_FILES)
    if not folder.is_dir():
        raise StartupError(f"The model folder '{model}' does not exist.")
    if not (folder / "config.json").is_file():
        raise StartupError(_NO_CONFIG.format(model))
    if not weights:
        return folder
    for pattern in _WEIGHT_FILES:
        if not is_local(model):
            # The folder is named after its commit, so the weights match the config.
            _download(model, folder.name, [pattern])
        if any(folder.glob(pattern)):
            return folder
    raise StartupError(f"'{model}' has no weights: expected {' or '.join(_WEIGHT_FILES)}.")


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        # The config names the commit, as in transformers: a mirror may list a newer one than it holds.
        config = hf_hub_download(model, "config.json", revision=revision, tqdm_class=_SlowProgress)
        commit = Path(config).parent.name
        return Path(
            snapshot_download(
                model, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_SlowProgress
            )
        )
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        raise StartupError(_explain(model, revision, error)) from error


def _explain(model: str, revision: str | None, error: BaseException) -> str:
    causes = (error, error.__cause__)
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return (
            f"'{model}' is a gated model. Accept its terms at https://huggingface.co/{model}, "
            "then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"'{model}' has no revision '{revision}'."
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return _NO_CONFIG.format(model)
    refused = any(getattr(getattr(cause, "response", None), "status_code", 0) in (401, 403, 404) for cause in causes)
    if refused or isinstance(error, hub_errors.HFValidationError):
        return (
            f"There is no model '{model}': it is neither a folder nor a model that the Hugging Face hub offers. "
            "Check the spelling; a private model needs HF_TOKEN."
        )
    return f"'{model}' is not a folder, is not cached and could not be downloaded: {str(error).splitlines()[0]}"
