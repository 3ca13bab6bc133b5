"""Whether two workers and a mode go together. A hand-edited model repository may get that wrong."""

from minedraft.errors import StartupError
from minedraft.protocol import WorkerInfo
from minedraft.settings import check_mode


def check_pair(mode: str, verifier: WorkerInfo, drafter: WorkerInfo | None) -> None:
    if drafter is None or not drafter.needs:
        return
    check_mode(mode, drafter.method)
    if verifier.needs != drafter.needs:
        raise StartupError(
            "The verifier does not send the features that the drafter takes: "
            "each needs the other's settings as `partner`. Use `minedraft export`."
        )
    if verifier.block_size != drafter.block_size:
        raise StartupError(f"A {drafter.method} drafter needs the verifier's block_size, {verifier.block_size}.")
