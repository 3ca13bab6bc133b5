"""What a worker's settings lead to, short of loading weights: a language model, or a head and its target."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture, read_architecture
from minedraft.checkpoints.heads import Head, head_refusal, read_head, recognise
from minedraft.checkpoints.hub import fetch
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.errors import StartupError
from minedraft.machine import Device
from minedraft.protocol import Needs
from minedraft.settings import WorkerSettings


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: Architecture
    head: Head | None = None
    target: "Checkpoint | None" = None  # of a head

    @property
    def method(self) -> str:
        return self.head.method if self.head else "draft_model"

    def footprint(self, settings: WorkerSettings) -> sizing.Footprint:
        weights = sizing.weight_bytes(settings, self.architecture, self.folder) // settings.tensor_parallel_size
        if self.head and self.target:
            if self.head.network == "native_mtp":
                weights //= len(self.target.architecture.layers)
            # At most: it may have its own embedding table and output head among those weights.
            shared = 2 * self.architecture.vocab_size * self.head.target_hidden_size
            weights += shared * sizing.DTYPE_BYTES[sizing.kv_dtype(settings, self.architecture)]
        return sizing.Footprint(weights, sizing.token_bytes(settings, self.architecture))


def read_model(settings: WorkerSettings, *, weights: bool = True) -> Checkpoint:
    folder = fetch(settings.model, settings.revision, weights=weights)
    return Checkpoint(folder, read_architecture(settings.model, folder, settings.hf_overrides))


def read_drafter(settings: WorkerSettings, target: WorkerSettings | None, *, weights: bool = True) -> Checkpoint:
    """For every method but `ngram`, which has no checkpoint."""
    folder = fetch(settings.model, settings.revision, weights=weights)
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise StartupError(f"The config.json of '{settings.model}' is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise StartupError(f"The config.json of '{settings.model}' is not a JSON object.")
    found = recognise(config) or _recognise_by_tensors(settings, config)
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
    served = read_model(target, weights=weights)
    # Its features come in the dtype that the target is served in.
    served = replace(
        served, architecture=replace(served.architecture, dtype=sizing.kv_dtype(target, served.architecture))
    )
    head = read_head(settings.model, found, config, target.model, served.architecture)
    return Checkpoint(folder, head.architecture, head, served)


def _recognise_by_tensors(settings: WorkerSettings, config: dict[str, object]) -> str:
    if settings.method == "mtp":
        return "mtp"
    if settings.method == "eagle" or config.get("num_hidden_layers") == 1:
        tensors = StoredTensors(settings.model, fetch(settings.model, settings.revision))
        if "fc.weight" in tensors:
            return "eagle"
    return "draft_model"


def needs_of_partner(verifier: WorkerSettings) -> Needs:
    if verifier.partner is None or verifier.partner.method == "ngram":
        return Needs()
    head = read_drafter(verifier.partner, verifier, weights=False).head
    return head.needs if head else Needs()


def neighbour_footprint(settings: WorkerSettings, gpu: int, *, drafting: bool) -> sizing.Footprint | None:
    """Of the other worker, if it is on this GPU too."""
    other = settings.partner
    if other is None or not Device.parse(other.device).overlaps(Device("cuda", (gpu,))):
        return None
    return (read_model(other) if drafting else read_drafter(other, settings)).footprint(other)
