"""The process group for tensor parallelism. Rank 0 is the verifier's Triton process, and it starts the other ranks."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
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
from minedraft.runtime.distributed.all_reduce import SymmetricMemorySum, gather, ordered_sum
from minedraft.settings import WorkerSettings

TIMEOUT_SECONDS = 30.0
ABORT_SECONDS = 5.0
_FAILURE = "failure"


class TensorParallelGroup:
    """One rank's handle on the group. Every rank must call the same collectives in the same order."""

    def __init__(self, rank: int, size: int, folder: str) -> None:
        self.rank, self.size = rank, size
        self._store = dist.FileStore(os.path.join(folder, "store"), size)  # type: ignore[attr-defined]
        self._device = torch.device("cpu")
        self._barriers = 0
        self._one_shot: SymmetricMemorySum | None = None
        self.drop_graphs: Callable[[], None] = lambda: None  # destroys the CUDA graphs that captured a collective

    def connect(self, device: torch.device) -> None:
        """Waits for all ranks, then initialises NCCL on GPUs or Gloo on CPUs."""
        self._device = device
        self.barrier()
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # a timeout fails the call, not the process
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=self._store,
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=TIMEOUT_SECONDS),
            device_id=device if on_gpu else None,
        )
        if on_gpu and os.environ.get("MINEDRAFT_SYMMETRIC_MEMORY") != "0":
            self._one_shot = SymmetricMemorySum.create(device, lambda works: all(self.all_gather_int(works)))

    def barrier(self) -> None:
        """Waits for all ranks. It has no timeout, because loading can be slow, but fails if a rank exits."""
        self._barriers += 1
        key = f"barrier {self._barriers}"
        self._store.add(key, 1)
        while self._store.add(key, 0) < self.size:
            if ended := self._exited_rank():
                raise StartupError(self._store.get(_FAILURE).decode() if self._store.check([_FAILURE]) else f"{ended}.")
            time.sleep(0.02)

    def report_failure(self, error: Exception) -> None:
        """Leaves a loading error for rank 0 to raise once this rank has exited."""
        self._store.set(_FAILURE, f"Rank {self.rank}: {error}")

    def all_reduce(self, local: Tensor) -> Tensor:
        """Sums a contiguous tensor over the ranks, always in rank order. It may overwrite `local`."""
        if not local.numel():
            return local
        return self._one_shot(local) if self._one_shot and self._one_shot.supports(local) else ordered_sum(local)

    def all_gather(self, local: Tensor) -> Tensor:
        """Concatenates every rank's [rows, columns] along the columns."""
        if not len(local):
            return local.new_empty(0, self.size * local.shape[1])
        return gather(local).transpose(0, 1).flatten(1)

    def all_gather_int(self, local: int) -> list[int]:
        """Returns every rank's value. Used while loading, so it waits without a timeout."""
        self.barrier()
        return self.all_gather(torch.tensor([[int(local)]], device=self._device))[0].tolist()

    def broadcast(self, tokens: Tensor) -> None:
        """Copies rank 0's tensor to the other ranks, in place."""
        dist.broadcast(tokens, 0)

    def _exited_rank(self) -> str | None:
        return None  # only rank 0 watches the others; a follower exits when its pipe closes


class LeaderGroup(TensorParallelGroup):
    """Rank 0's handle. It starts the follower processes, sends them each pass, and stops them."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._folder = tempfile.mkdtemp(prefix="minedraft-ranks-")
        super().__init__(0, settings.tensor_parallel_size, self._folder)
        self._failure: str | None = None
        self._pipes: list[Connection[Any, Any]] = []
        self.followers: list[subprocess.Popen[bytes]] = []
        # Inside Triton, sys.executable may not be a usable Python interpreter.
        python = settings.rank_python or "python3"
        search = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": search, "PYTHONSAFEPATH": "1"}  # no imports from the working folder
        program = python.encode("utf-8", "surrogateescape")  # Triton's Python would encode it as ASCII
        for rank in range(1, self.size):
            reader, writer = Pipe(duplex=False)
            command: list[str | bytes] = [
                program,
                "-m",
                "minedraft.runtime.distributed.follower",
                str(rank),
                self._folder,
            ]
            try:
                with reader:
                    process = subprocess.Popen(command, stdin=reader.fileno(), env=environment)
            except OSError as error:
                self.close()
                raise StartupError(
                    f"Cannot start a rank with '{python}': {error.strerror}. Set --rank-python."
                ) from None
            self.followers.append(process)
            self._pipes.append(writer)
            with contextlib.suppress(BrokenPipeError):  # the first barrier reports the exit
                writer.send_bytes(msgspec.msgpack.encode(settings))

    def send(self, message: object) -> None:
        """Sends a message to every follower. Raises WorkerLostError if one has exited."""
        if failure := self._failure or self._exited_rank():
            raise self.abort(failure)
        for pipe in self._pipes:
            pipe.send_bytes(msgspec.msgpack.encode(message))

    def wait_for(self, wait: Callable[[float], bool]) -> None:
        """Calls a device event's `wait` until it succeeds. NCCL's own timeout does not cover CUDA graphs."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not wait(0.1):
            if self._exited_rank() or time.monotonic() > deadline:
                raise self.abort(f"a rank did not answer in {TIMEOUT_SECONDS:.0f} s")

    def abort(self, reason: str) -> WorkerLostError:
        """Stops the ranks after a failed pass, and returns the error to raise. Every later `send` fails too."""
        if self._failure is None:
            self._failure = self._exited_rank() or reason
            self.close()
        return WorkerLostError(f"tensor parallelism has stopped: {self._failure}")

    def close(self) -> None:
        for process in self.followers:
            process.kill()
            process.wait()
        for pipe in self._pipes:
            pipe.close()
        if dist.is_initialized():
            if self._device.type == "cuda":
                self._abort_nccl()
            else:
                dist.destroy_process_group()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _abort_nccl(self) -> None:
        """Destroying NCCL's group would wait for the killed ranks, so it is aborted.

        The abort waits until every graph that captured a collective is destroyed, and destroying one can wait for a
        kernel that only the abort ends. So both run at once, and are left behind if they take too long.
        """
        steps = self.drop_graphs, dist.distributed_c10d._abort_process_group
        threads = [threading.Thread(target=step, name="minedraft-abort", daemon=True) for step in steps]
        deadline = time.monotonic() + ABORT_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _exited_rank(self) -> str | None:
        for rank, process in enumerate(self.followers, 1):
            if process.poll() is not None:
                return f"rank {rank} of the verifier ended with status {process.returncode}"
        return None
