"""Finds the GGUF file that a model's name stands for: a path, `owner/repo/file.gguf`, or `owner/repo:Q4_K_M`."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download

from minedraft.errors import StartupError

_ON_THE_HUB = re.compile(r"([\w.-]+/[\w.-]+)(?:/(.+\.gguf)|:(\w+))")


def names_gguf(model: str) -> bool:
    return not Path(model).expanduser().is_dir() and (
        model.lower().endswith(".gguf") or bool(_ON_THE_HUB.fullmatch(model))
    )


def download_gguf(model: str, revision: str | None, cache: str | None) -> Path:
    """Downloads the one file that `model` names. Raises the hub's own errors."""
    if not (match := _ON_THE_HUB.fullmatch(model)):
        raise StartupError(f"The GGUF file '{model}' does not exist.")
    repository, file, kind = match.groups()
    patterns = [file] if file else [f"*[-._]{each}.gguf" for each in (kind.upper(), kind.lower())]
    folder = snapshot_download(
        repository, revision=revision, cache_dir=cache, allow_patterns=patterns, ignore_patterns=["*mmproj*"]
    )
    found = sorted({path for each in patterns for path in Path(folder).glob(each) if "mmproj" not in path.name})
    if len(found) != 1:
        problem = f"several: {', '.join(path.name for path in found)}" if found else "none"
        raise StartupError(f"'{model}' must name one GGUF file of {repository}, and names {problem}.")
    return found[0]
