"""Resolves a model name to a local folder, downloading from the Hugging Face hub if needed."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from minedraft.checkpoints.formats.gguf_names import download_gguf, names_gguf
from minedraft.errors import StartupError
from minedraft.machine import openable_path

_SMALL_FILES = ["*.json", "merges.txt", "*.model", "*.jinja", "*.tiktoken", "mask_embedding.pt"]
# In order of preference. transformers loads .bin files with weights_only, so they cannot run code.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]
_GGUF_LINK = "model.gguf"  # in the folder that stands for a GGUF file
_MISSING_FILE = "'{}' is not a transformers model: it has no {}."


class _SlowProgress(tqdm):
    """A progress bar that appears only after one second."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "delay": 1})  # type: ignore[no-untyped-call]


def weight_files(folder: Path) -> list[Path]:
    return next((found for pattern in (*_WEIGHT_FILES, _GGUF_LINK) if (found := sorted(folder.glob(pattern)))), [])


def is_local(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or os.path.isdir(model) or (names_gguf(model) and os.path.isfile(model))


def fetch(model: str, revision: str | None = None, *, weights: bool = True, cache: str | None = None) -> Path:
    """Returns the folder that holds `model`. A local folder is only read, and needs no network."""
    if names_gguf(model):
        return openable_path(_fetch_gguf(model, revision, cache))
    download = partial(_download, model, cache=cache)
    folder = Path(model).expanduser().absolute() if is_local(model) else download(revision, _SMALL_FILES)
    commit, folder = folder.name, openable_path(folder)
    if not folder.is_dir():
        raise StartupError(f"The model folder '{model}' does not exist.")
    if not (folder / "config.json").is_file():
        if file := min(folder.glob("*.gguf"), default=None):
            raise StartupError(f"'{model}' is a folder of GGUF files. Name one of them, such as '{file}'.")
        raise StartupError(_MISSING_FILE.format(model, "config.json"))
    if not weights or (folder / _GGUF_LINK).exists():
        return folder
    for pattern in _WEIGHT_FILES:
        if not is_local(model):
            # The folder is named after its commit, so the weights match the config.
            download(commit, [pattern])
        if any(folder.glob(pattern)):
            return folder
    raise StartupError(f"'{model}' has no weights: expected {' or '.join(_WEIGHT_FILES)}.")


def pinned_revision(model: str, revision: str | None, cache: str | None) -> str | None:
    """Returns the commit that `revision` of a model on the hub names now. For a folder or a GGUF file, `revision`."""
    if is_local(model) or names_gguf(model):
        return revision
    return _download(model, revision, _SMALL_FILES, cache=cache).name


def fetch_files(name: str, required: str, alternatives: Sequence[str], cache: str | None) -> Path:
    """Returns a folder with the file `required`. From the hub it also gets the first of `alternatives` that exists."""
    if is_local(name):
        if not (folder := openable_path(Path(name).expanduser().absolute())).is_dir():
            raise StartupError(f"The folder '{name}' does not exist.")
        if not (folder / required).is_file():
            raise StartupError(f"The folder '{name}' has no {required}.")
        return folder
    folder = _download(name, None, [required], required, cache)
    for file in alternatives:
        if (_download(name, folder.name, [file], required, cache) / file).is_file():
            break
    return openable_path(folder)


def fetch_tokenizer(name: str, revision: str | None = None) -> Path:
    """Returns the folder that holds a tokenizer. Unlike a model's, it needs no config.json."""
    if not is_local(name):
        return openable_path(_download(name, revision, _SMALL_FILES, "tokenizer_config.json"))
    if not (folder := openable_path(Path(name).expanduser().absolute())).is_dir():
        raise StartupError(f"The tokenizer folder '{name}' does not exist.")
    return folder


def _fetch_gguf(model: str, revision: str | None, cache: str | None) -> Path:
    """A GGUF file has its config inside, so the whole of it is needed even for that."""
    from minedraft.checkpoints.formats.gguf_folder import gguf_folder  # imports torch

    try:
        file = Path(model).expanduser() if is_local(model) else download_gguf(model, revision, cache)
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        raise StartupError(_explain(model, revision, error)) from error
    return gguf_folder(model, file)


def _download(
    model: str, revision: str | None, patterns: list[str], required: str = "config.json", cache: str | None = None
) -> Path:
    try:
        # Take the commit from a file's path, as transformers does: a mirror may list a commit that it lacks.
        config = hf_hub_download(model, required, revision=revision, cache_dir=cache, tqdm_class=_SlowProgress)
        commit = Path(config).parent.name
        return Path(
            snapshot_download(
                model,
                revision=commit,
                cache_dir=cache,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=_SlowProgress,
            )
        )
    except hub_errors.RemoteEntryNotFoundError as error:
        raise StartupError(_MISSING_FILE.format(model, required)) from error
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        raise StartupError(_explain(model, revision, error)) from error


def _explain(model: str, revision: str | None, error: BaseException) -> str:
    """Turns a download error into a message for the user."""
    causes = (error, error.__cause__)
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return (
            f"'{model}' is a gated model. Accept its terms at https://huggingface.co/{model}, "
            "then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"'{model}' has no revision '{revision}'."
    refused = any(getattr(getattr(cause, "response", None), "status_code", 0) in (401, 403, 404) for cause in causes)
    if refused or isinstance(error, hub_errors.HFValidationError):
        return (
            f"There is no model '{model}': it is neither a folder nor a model that the Hugging Face hub offers. "
            "Check the spelling; a private model needs HF_TOKEN."
        )
    return f"'{model}' is not a folder, is not cached and could not be downloaded: {str(error).splitlines()[0]}"
