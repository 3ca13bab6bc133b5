"""Resolves a worker's settings to a checkpoint, without loading weights: a language model, or a head and its target."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture, read_architecture
from minedraft.checkpoints.files import read_json
from minedraft.checkpoints.head_formats import detect_method, read_head
from minedraft.checkpoints.heads import Head, head_refusal
from minedraft.checkpoints.hub import fetch, weight_files
from minedraft.checkpoints.parameters import Parameter, head_parameters, model_parameters
from minedraft.checkpoints.quantisation import other_declaration
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.checkpoints.weight_memory import weight_bytes
from minedraft.errors import StartupError
from minedraft.machine import Device
from minedraft.protocol import HiddenStateSpec
from minedraft.settings import WorkerSettings


@dataclass(frozen=True)
class Checkpoint:
    """A local model folder and its parsed config."""

    folder: Path
    architecture: Architecture
    head: Head | None = None
    target: "Checkpoint | None" = None  # set if this is a head
    name: str = ""  # as the user gave it

    @property
    def method(self) -> str:
        return self.head.method if self.head else "draft_model"

    @cached_property
    def parameters(self) -> list[Parameter]:
        name = self.name or str(self.folder)
        if self.head and self.target:
            return head_parameters(name, self.head, self.target.architecture)
        return model_parameters(name, self.architecture.config)

    def footprint(
        self, settings: WorkerSettings, packed_bits: int | None = None, *, fused: bool = False
    ) -> sizing.Footprint:
        """Estimates the memory for weights and for one token's KV, on each rank. `weight_bytes` has the arguments."""
        weights = weight_bytes(settings, self.architecture, self.parameters, packed_bits, fused)
        return sizing.Footprint(weights, sizing.token_bytes(settings, self.architecture))


def fetch_for(settings: WorkerSettings, *, weights: bool = True) -> Path:
    return fetch(settings.model, settings.revision, weights=weights, cache=settings.download_dir)


def read_model(settings: WorkerSettings, *, weights: bool = True) -> Checkpoint:
    """Fetches a language model and reads its config. With `weights=False` the weights are not downloaded."""
    folder = fetch_for(settings, weights=weights)
    return Checkpoint(folder, read_architecture(settings.model, folder, settings.hf_overrides), name=settings.model)


def read_drafter(settings: WorkerSettings, target: WorkerSettings | None, *, weights: bool = True) -> Checkpoint:
    """Fetches a draft model or head, and detects its method. Not for `ngram`, which has no checkpoint."""
    folder = fetch_for(settings, weights=weights)
    config = read_json(folder / "config.json")
    found = detect_method(config) or _detect_method_from_tensors(settings, config, folder, weights)
    # A DSpark checkpoint without its Markov head is DFlash's network.
    if settings.method not in ("auto", found) and {settings.method, found} != {"dflash", "dspark"}:
        raise StartupError(f"The method is given as '{settings.method}', and '{settings.model}' is for '{found}'.")
    if found == "draft_model":
        return read_model(settings, weights=weights)
    if target is None:
        raise StartupError(
            f"'{settings.model}' is a head, so its settings need the verifier's as `partner`. Use `minedraft export`."
        )
    if (folder / "mask_embedding.pt").exists():
        raise head_refusal(settings.model, target.model, "a separate mask_embedding.pt is not supported")
    if found != "mtp" and (place := other_declaration(folder, config)):  # a native MTP layer is read as its target is
        raise head_refusal(settings.model, target.model, f"quantised heads are not supported (see {place})")
    served = read_model(target, weights=weights)
    # The head receives hidden states in the dtype that the target is served in.
    served = replace(
        served, architecture=replace(served.architecture, dtype=sizing.kv_dtype(target, served.architecture))
    )
    head = read_head(settings.model, found, config, target.model, served.architecture)
    return Checkpoint(folder, head.architecture, head, served, settings.model)


def _detect_method_from_tensors(
    settings: WorkerSettings, config: dict[str, object], folder: Path, weights: bool
) -> str:
    if settings.method == "mtp" or (settings.method == "eagle" and not (weights or weight_files(folder))):
        return settings.method
    if settings.method == "eagle" or config.get("num_hidden_layers") == 1:
        tensors = StoredTensors(settings.model, fetch_for(settings))
        if "fc.weight" in tensors:
            return "eagle"
    return "draft_model"


def hidden_state_spec_of_partner(verifier: WorkerSettings) -> HiddenStateSpec:
    """The hidden states that the verifier must send to its drafter."""
    if verifier.partner is None or verifier.partner.method == "ngram":
        return HiddenStateSpec()
    head = read_drafter(verifier.partner, verifier, weights=False).head
    return head.hidden_state_spec if head else HiddenStateSpec()


def neighbour_footprint(settings: WorkerSettings, gpu: int, *, drafting: bool) -> sizing.Footprint | None:
    """The other worker's footprint if it uses this GPU too, and otherwise None."""
    other = settings.partner
    if other is None or not Device.parse(other.device).overlaps(Device("cuda", (gpu,))):
        return None
    return (read_model(other) if drafting else read_drafter(other, settings)).footprint(other)
