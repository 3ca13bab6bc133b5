"""Runs a start's preflight in a child process without torch, which takes half the time and leaves no memory in use.

transformers imports torch if it can, though configs and tokenizers do not need it. It decides that once in a process.
"""

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from msgspec.structs import replace

from minedraft.checkpoints.hub import pinned_revision
from minedraft.imports import block_torch_import, gc_paused
from minedraft.settings import Deployment, WorkerSettings


def run_preflight(deployment: Deployment, report: Callable[[str], None]) -> Deployment:
    """Pins each model's revision, and returns the result of `preflight.prepare`.

    Some checks need torch: those of a GPU, a GGUF file, an adapter, and the size of a model that is not downloaded or
    barely fits. So if the child fails for any reason, this process runs the preflight, and its outcome counts.
    """
    with gc_paused():
        if "torch" in sys.modules:
            deployment = _pin_revisions(deployment)
        else:
            with _start_child() as child:
                deployment = _pin_revisions(deployment)  # this waits for the network while the child imports
                if prepared := _ask(child, deployment, report):
                    return prepared
        from minedraft.launch import preflight

        return preflight.prepare(deployment, report)


def _pin_revisions(deployment: Deployment) -> Deployment:
    """Asks the hub once for each model's commit. The files that are checked are then the files that are served."""

    def pinned(settings: WorkerSettings) -> WorkerSettings:
        if settings.method == "ngram":
            return settings
        return replace(settings, revision=pinned_revision(settings.model, settings.revision, settings.download_dir))

    verifier = pinned(deployment.verifier)
    return replace(deployment, verifier=verifier, drafter=deployment.drafter and pinned(deployment.drafter))


@contextlib.contextmanager
def _start_child() -> Iterator[Connection]:
    """Yields the connection to a process that runs `_answer`, and kills that process at the end."""
    to_child, to_parent = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_answer, args=(to_parent, to_child))
    with to_parent:
        child.start()
    try:
        yield to_child
    finally:
        child.kill()
        child.join()
        to_child.close()


def _ask(child: Connection, deployment: Deployment, report: Callable[[str], None]) -> Deployment | None:
    """Returns the prepared deployment, or None if the child ended without one."""
    try:
        child.send(deployment)
        answer: tuple[Deployment, list[str]] = child.recv()
    except (EOFError, ConnectionError):
        return None
    prepared, messages = answer
    for message in messages:
        report(message)
    return prepared


def _answer(parent: Connection, parents_end: Connection) -> None:
    parents_end.close()  # otherwise `recv` would wait forever for a parent that was killed
    with contextlib.suppress(Exception, KeyboardInterrupt):
        block_torch_import()
        from minedraft.launch import preflight

        messages: list[str] = []
        parent.send((preflight.prepare(parent.recv(), messages.append), messages))
