"""Chooses a device for each worker."""

from minedraft import machine, topology
from minedraft.errors import StartupError
from minedraft.machine import Device
from minedraft.runtime import gpu_driver

# In `auto` mode, the drafter gets cores of its own only if there are this many. With fewer, the verifier needs all of
# them, and the two models mostly run in turn.
_MIN_CORES_TO_SPLIT = 8


def gpu_count() -> int:
    if not gpu_driver.has_driver():  # this saves the import, which takes a second
        return 0
    import torch

    return torch.cuda.device_count()


def choose_devices(
    target: str | None, draft: str | None, *, mode: str, drafting: bool, gpus: int, ranks: int | None = None
) -> tuple[Device, Device]:
    """Returns the devices of the verifier and the drafter.

    `target` and `draft` are the devices that the user named, if any; the others are chosen here. `ranks` is the
    tensor-parallel size.
    """
    drafter = Device.parse(draft) if draft else None
    if drafter and drafter.kind == "cuda" and len(drafter.indices) > 1:
        raise StartupError(f"'{drafter}' names several GPUs, and the drafter runs on one.")
    verifier = Device.parse(target) if target else Device("cpu")
    if gpus and not target:
        # The verifier takes the drafter's GPU only if it needs them all.
        order = sorted(
            range(max(gpus, ranks or 1)), key=lambda gpu: bool(drafter and drafter.overlaps(Device("cuda", (gpu,))))
        )
        verifier = Device("cuda", tuple(sorted(order[: ranks or 1])))
    if verifier.kind == "cuda":
        machine.check_ranks(verifier, ranks or len(verifier.indices))
        # Rank 0 also samples, so a drafter without a GPU of its own shares the last rank's.
        other = next((index for index in range(gpus) if index not in verifier.indices), verifier.indices[-1])
        return verifier, drafter or Device("cuda", (other,))

    allowed = machine.allowed_cores()
    cores, spare = topology.worker_cores(allowed, machine.cpu_limit(), ranks or 1)
    if not target and len(topology.numa_nodes(allowed)) > 1:
        verifier = Device("cpu", cores)
    split_cores = drafting and (mode in ("parallel", "ahead") or (mode == "auto" and len(cores) >= _MIN_CORES_TO_SPLIT))
    if split_cores and not target and not draft and len(cores) > 1:
        drafter = Device("cpu", (spare or cores)[-max(1, len(cores) // 4) :])
    if split_cores and not target and drafter and drafter.kind == "cpu":
        verifier = _remaining(cores, drafter)
    return verifier, drafter or (_remaining(cores, verifier) if split_cores else verifier)


def _remaining(cores: tuple[int, ...], taken: Device) -> Device:
    """The cores that `taken` leaves free, or `taken` itself if it leaves none."""
    rest = tuple(core for core in cores if core not in taken.indices)
    return Device("cpu", rest) if taken.indices and rest else taken


def check_exists(device: Device) -> None:
    if device.kind == "cpu":
        machine.check_cores(device)
    elif device.indices[-1] >= (count := gpu_count()):
        found = f"it has {count}, numbered from 0" if count else "torch finds none; use a cpu device"
        raise StartupError(f"This machine has no GPU '{device}': {found}.")
