"""The processes that share one verifier. Rank 0 is the Triton model's own, and starts the others."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from minedraft.errors import StartupError, WorkerLostError
from minedraft.settings import WorkerSettings

TIMEOUT_SECONDS = 30.0
_FAILURE = "failure"
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before torch 2.13


class Ranks:
    """One rank's view of all. Every rank must make the same calls in the same order."""

    def __init__(self, rank: int, size: int, folder: str) -> None:
        self.rank, self.size = rank, size
        self._store = dist.FileStore(os.path.join(folder, "store"), size)  # type: ignore[attr-defined]
        self._device = torch.device("cpu")
        self._meetings = 0

    def connect(self, device: torch.device) -> None:
        self._device = device
        self.meet()
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # at a timeout, end the call and not the process
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=self._store,
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=TIMEOUT_SECONDS),
            device_id=device if on_gpu else None,
        )

    def meet(self) -> None:
        """Waits for the others for as long as they live, since loading may outlast any short timeout."""
        self._meetings += 1
        key = f"meeting {self._meetings}"
        self._store.add(key, 1)
        while self._store.add(key, 0) < self.size:
            if ended := self._ended():
                raise StartupError(self._store.get(_FAILURE).decode() if self._store.check([_FAILURE]) else f"{ended}.")
            time.sleep(0.02)

    def report_failure(self, error: Exception) -> None:
        self._store.set(_FAILURE, f"Rank {self.rank}: {error}")

    def sum(self, own: Tensor) -> Tensor:
        dist.all_reduce(own)
        return own

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's [rows, columns], side by side."""
        if not len(own):
            return own.new_empty(0, self.size * own.shape[1])
        every = own.new_empty(self.size * len(own), own.shape[1])
        _all_gather(every, own.contiguous())
        return every.view(self.size, *own.shape).transpose(0, 1).flatten(1)

    def counts(self, own: int) -> list[int]:
        self.meet()
        return self.gather(torch.tensor([[own]], device=self._device))[0].tolist()

    def share(self, tokens: Tensor) -> None:
        """From rank 0 to the others, in place."""
        dist.broadcast(tokens, 0)

    def _ended(self) -> str | None:
        return None  # a follower ends with its pipe


class Leader(Ranks):
    def __init__(self, settings: WorkerSettings) -> None:
        self._folder = tempfile.mkdtemp(prefix="minedraft-ranks-")
        super().__init__(0, settings.tensor_parallel_size, self._folder)
        self._failure: str | None = None
        self._pipes: list[Connection[Any, Any]] = []
        self.followers: list[subprocess.Popen[bytes]] = []
        # Inside Triton, sys.executable is not an interpreter that can be relied on.
        python = settings.rank_python or "python3"
        search = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        for rank in range(1, self.size):
            theirs, ours = Pipe(duplex=False)
            command = [python, "-m", "minedraft.runtime.follower", str(rank), self._folder]
            try:
                with theirs:
                    process = subprocess.Popen(command, stdin=theirs.fileno(), env={**os.environ, "PYTHONPATH": search})
            except OSError as error:
                self.close()
                raise StartupError(
                    f"Cannot start a rank with '{python}': {error.strerror}. Set --rank-python."
                ) from None
            self.followers.append(process)
            self._pipes.append(ours)
            with contextlib.suppress(BrokenPipeError):  # the first meeting says why
                ours.send_bytes(msgspec.msgpack.encode(settings))

    def announce(self, message: object) -> None:
        if failure := self._failure or self._ended():
            raise self.fail(failure)
        for pipe in self._pipes:
            pipe.send_bytes(msgspec.msgpack.encode(message))

    def wait(self) -> None:
        """For the pass. NCCL's own timeout does not cover what runs inside a graph."""
        if self._device.type != "cuda":
            return
        done, deadline = torch.cuda.Event(), time.monotonic() + TIMEOUT_SECONDS
        done.record()
        while not done.query():
            if self._ended() or time.monotonic() > deadline:
                raise self.fail(f"a rank did not answer in {TIMEOUT_SECONDS:.0f} s")

    def fail(self, reason: str) -> WorkerLostError:
        """The ranks are out of step for good, so they are stopped, and every later call fails at once."""
        if self._failure is None:
            self._failure = self._ended() or reason
            self.close()
        return WorkerLostError(f"tensor parallelism has stopped: {self._failure}")

    def close(self) -> None:
        for process in self.followers:
            process.kill()
            process.wait()
        for pipe in self._pipes:
            pipe.close()
        if dist.is_initialized():
            # An orderly end of NCCL would wait for the others.
            (
                dist.distributed_c10d._abort_process_group
                if self._device.type == "cuda"
                else dist.destroy_process_group
            )()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ended(self) -> str | None:
        for rank, process in enumerate(self.followers, 1):
            if process.poll() is not None:
                return f"rank {rank} of the verifier ended with status {process.returncode}"
        return None
