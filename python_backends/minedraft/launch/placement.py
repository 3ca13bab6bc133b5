"""Which device each worker gets."""

from minedraft import machine
from minedraft.errors import StartupError
from minedraft.machine import Device

# With fewer cores than this, the verifier needs all of them and the models mostly take turns.
_CORES_TO_SPARE = 8


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def place(
    target: str | None, draft: str | None, *, mode: str, drafting: bool, gpus: int, ranks: int | None = None
) -> tuple[Device, Device]:
    """The devices that were asked for, and for the others the best that the machine has."""
    drafter = Device.parse(draft) if draft else None
    if drafter and drafter.kind == "cuda" and len(drafter.indices) > 1:
        raise StartupError(f"'{drafter}' names several GPUs, and the drafter runs on one.")
    verifier = Device.parse(target) if target else Device("cpu")
    if gpus and not target:
        # The drafter's GPU is the last that the verifier takes.
        order = sorted(
            range(max(gpus, ranks or 1)), key=lambda gpu: bool(drafter and drafter.overlaps(Device("cuda", (gpu,))))
        )
        verifier = Device("cuda", tuple(sorted(order[: ranks or 1])))
    if verifier.kind == "cuda":
        machine.check_ranks(verifier, ranks or len(verifier.indices))
        # Rank 0 also samples, so a drafter without a GPU of its own shares the last rank's.
        other = next((index for index in range(gpus) if index not in verifier.indices), verifier.indices[-1])
        return verifier, drafter or Device("cuda", (other,))

    cores = machine.allowed_cores()
    cores = cores[: max(1, int(min(len(cores), machine.cpu_limit())))]
    apart = drafting and (mode in ("parallel", "ahead") or (mode == "auto" and len(cores) >= _CORES_TO_SPARE))
    if apart and not target and not draft and len(cores) > 1:
        drafter = Device("cpu", cores[-max(1, len(cores) // 4) :])
    if apart and not target and drafter and drafter.kind == "cpu":
        verifier = _remaining(cores, drafter)
    return verifier, drafter or (_remaining(cores, verifier) if apart else verifier)


def _remaining(cores: tuple[int, ...], taken: Device) -> Device:
    rest = tuple(core for core in cores if core not in taken.indices)
    return Device("cpu", rest) if taken.indices and rest else taken


def check_exists(device: Device) -> None:
    if device.kind == "cpu":
        machine.check_cores(device)
    elif device.indices[-1] >= (count := gpu_count()):
        found = f"it has {count}, numbered from 0" if count else "torch finds none; use a cpu device"
        raise StartupError(f"This machine has no GPU '{device}': {found}.")
