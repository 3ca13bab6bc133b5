"""Reads single tensors of a checkpoint without loading the model."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from minedraft.checkpoints.files import file_error, read_json, reason_of
from minedraft.checkpoints.hub import weight_files
from minedraft.errors import StartupError

_FULL_PRECISION = ("F16", "BF16", "F32", "F64")  # as safetensors names them


def loaded_files(folder: Path) -> list[Path]:
    """The weight files that transformers loads: a single file, or else the shards that the index names."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return _shards(index)
    return []


def first_quantised_weight(folder: Path) -> str | None:
    """Describes a weight that is stored as integers or in 8 bits, if the safetensors files have one."""
    for file in (file for file in loaded_files(folder) if file.suffix == ".safetensors"):
        with safe_open(file, "pt") as handle:
            for key in handle.keys():  # noqa: SIM118 (it is not a dict)
                if key.endswith(".weight") and (dtype := handle.get_slice(key).get_dtype()) not in _FULL_PRECISION:
                    return f"{key} in {file.name} has the type {dtype}"
    return None


class StoredTensors(Mapping[str, Any]):
    """A checkpoint's tensors by name. Safetensors files are read lazily."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._readers: dict[str, Callable[[], Any]] = {}
        self.files: dict[str, Path] = {}  # by tensor
        # An MTP layer may be in a file that the index leaves out. Such files come first, so that they override nothing.
        loaded = loaded_files(folder)
        for file in (*(file for file in weight_files(folder) if file not in loaded), *loaded):
            try:
                readers = _open(file)
            except Exception as error:  # each file format raises its own types
                reason = "it is a pickle of more than tensors" if "eights only" in str(error) else reason_of(error)
                raise StartupError(f"Cannot load the weights of '{name}' from {file.name}: {reason}.") from error
            self._readers |= readers
            self.files |= dict.fromkeys(readers, file)

    def __getitem__(self, key: str) -> Any:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def dense(self, key: str) -> Any:
        """Returns a layer's weight. Raises if that is quantised and means nothing without other tensors."""
        layer = key.removesuffix("weight")
        others = [name for name in self if name.startswith(layer) and name not in (key, f"{layer}bias")]
        if key in self and self.files[key].suffix == ".gguf":  # its blocks include their scales
            return self[key].dequantize()
        if others or not (tensor := self[key]).is_floating_point() or tensor.itemsize == 1:
            raise StartupError(f"The layer {layer[:-1]} of '{self._name}' is quantised, and a head cannot use that.")
        return tensor

    def embeddings(self) -> Any:
        if (key := self._weight_of("embed_tokens", "wte", "embed_in")) is None:
            raise StartupError(f"'{self._name}' has no embedding table that a head could share.")
        return self.dense(key)

    def output_head(self) -> Any:
        """The output head's weight, or the embedding table if the two are tied."""
        key = self._weight_of("lm_head", "embed_out")
        return self.dense(key) if key else self.embeddings()

    def _weight_of(self, *layer_names: str) -> str | None:
        """The name of the weight of a layer with one of these names. A packed layer has no tensor of that name."""
        layers = [layer for key in self if (layer := key.rpartition(".")[0]).rpartition(".")[2] in layer_names]
        # A native MTP layer may have a copy, under a longer name.
        return f"{min(layers, key=len)}.weight" if layers else None


def _shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(name, str) for name in names.values())):
        raise file_error(index, "it needs a weight_map from tensor names to file names")
    shards = [index.parent / name for name in sorted(set(names.values()))]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise file_error(index, f"it names the file {missing[0].name}, which is missing")
    return shards


def _open(file: Path) -> dict[str, Callable[[], Any]]:
    if file.suffix == ".safetensors":
        handle = safe_open(file, "pt")
        names = handle.keys()
        return {key: partial(handle.get_tensor, key) for key in names}
    if file.suffix == ".gguf":
        from minedraft.checkpoints.formats.gguf_tensors import open_gguf  # imports torch

        return open_gguf(file)
    import torch

    tensors = torch.load(file, map_location="cpu", weights_only=True)
    return {key: partial(tensors.get, key) for key in tensors}
