"""Single tensors of a checkpoint, without loading the rest."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from minedraft.checkpoints.hub import weight_files
from minedraft.errors import StartupError


class StoredTensors(Mapping[str, Any]):
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._readers: dict[str, Callable[[], Any]] = {}
        for file in weight_files(folder):
            try:
                self._readers.update(_open(file))
            except Exception as error:  # each format has errors of its own
                reason = (
                    "it is a pickle of more than tensors" if "eights only" in str(error) else str(error).splitlines()[0]
                )
                raise StartupError(f"Cannot read {file.name} of '{name}': {reason}.") from error

    def __getitem__(self, key: str) -> Any:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def embeddings(self) -> Any:
        keys = [key for key in self if key.endswith(("embed_tokens.weight", "wte.weight", "embed_in.weight"))]
        if not keys:
            raise StartupError(f"'{self._name}' has no embedding table that a head could share.")
        return self[min(keys, key=len)]  # a native MTP layer may have a copy, under a longer name

    def output_head(self) -> Any:
        keys = [key for key in self if key.endswith(("lm_head.weight", "embed_out.weight"))]
        return self[min(keys, key=len)] if keys else self.embeddings()


def _open(file: Path) -> dict[str, Callable[[], Any]]:
    if file.suffix == ".safetensors":
        handle = safe_open(file, "pt")
        names = handle.keys()
        return {key: partial(handle.get_tensor, key) for key in names}
    import torch

    tensors = torch.load(file, map_location="cpu", weights_only=True)
    return {key: partial(tensors.get, key) for key in tensors}
