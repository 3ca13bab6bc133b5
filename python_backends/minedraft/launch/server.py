"""Starts a tritonserver process, waits until it is ready, and stops it without leaving processes or files behind."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from minedraft.errors import MineDraftError, StartupError
from minedraft.launch.access import Access
from minedraft.launch.addresses import Addresses
from minedraft.launch.environment import server_environment
from minedraft.launch.http import read_url
from minedraft.launch.installation import Installation, find_installation
from minedraft.launch.log import LogReader
from minedraft.launch.preflight_process import run_preflight
from minedraft.launch.repository import server_flags, write_repository
from minedraft.launch.scratch import Scratch
from minedraft.launch.start_monitor import StartMonitor, model_processes
from minedraft.settings import DEFAULT_TRITON_MODEL_NAME, OWNER_KEY_VARIABLE, Deployment, triton_model

_EXIT_SECONDS = 5
# Waits for its input to close, then kills process group $1 and removes shared memory $2* and folder $3.
_CLEANUP_SCRIPT = 'read -r _; kill -s KILL -- "-$1"; sleep 0.2; rm -rf -- /dev/shm/"$2"* "$3"'

Report = Callable[[str], None]


class GpuRefusedError(StartupError):
    """Triton cannot use a GPU that a model's instance group names."""


class Server:
    """A tritonserver process. The constructor starts it, and leaving the `with` block stops it.

    `source` is a model repository, or a deployment to write one for. `report` is given the models' log messages.
    `model_name` is the orchestrator's name in a repository; a deployment has its own.
    """

    def __init__(
        self,
        installation: Installation,
        source: Deployment | Path,
        addresses: Addresses,
        report: Report,
        flags: Sequence[str] = (),
        access: Access | None = None,
        gpu_instances: bool = True,
        model_name: str = DEFAULT_TRITON_MODEL_NAME,
    ) -> None:
        self._model_name = source.engine.triton_model_name if isinstance(source, Deployment) else model_name
        self.addresses = addresses.with_free_ports()
        self.access = access or Access()
        self._report = report
        self._scratch = scratch = Scratch()
        self._region_prefix = f"minedraft_{secrets.token_hex(6)}_"
        self._ready = self._failed = False
        self.log = scratch.path / "tritonserver.log"
        repository = scratch.alias(source) if isinstance(source, Path) else scratch.plain / "models"
        if isinstance(source, Deployment):
            write_repository(source, repository, gpu_instances=gpu_instances)
            flags = [*server_flags(source), *flags]
        command = [
            str(installation.binary),
            f"--model-repository={repository}",
            f"--backend-directory={installation.backend_directory(scratch)}",
            f"--backend-config=python,shm-region-prefix-name={self._region_prefix}",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            "--disable-auto-complete-config",  # auto-completion would start each model's process twice
            "--model-load-thread-count=7",
            *self.addresses.flags(),
            *self.access.flags(),
            *flags,
        ]
        self._log = LogReader(self.log)
        # The models import from their working folder first, so it must not be the user's.
        working_folder = scratch.path / "empty"
        working_folder.mkdir()
        with self.log.open("a") as log, self.addresses.reserve() as reserved:
            # In a session of its own, so that Ctrl-C reaches only this process, which stops the server in order.
            self.process = subprocess.Popen(
                command,
                cwd=working_folder,
                env=server_environment(installation, scratch) | {OWNER_KEY_VARIABLE: self.access.owner_key},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._reserved_ports = reserved.pop_all()
        self._cleanup_process = _start_cleanup_process(self.process.pid, self._region_prefix, scratch.path)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def model(self, role: str = "orchestrator") -> str:
        """The name in Triton of the model with this role."""
        return triton_model(self._model_name, role)

    def ask(self, route: str, body: Any = None, timeout: float = 120) -> str:
        """Calls /v2/`route` over HTTP with the owner's keys, and returns the response's body."""
        return read_url(f"{self.addresses.url('http')}/v2/{route}", body, timeout, self.access.headers())

    def wait_until_ready(self) -> None:
        monitor = StartMonitor(self.process.pid)
        while self.check("did not start"):
            if problem := monitor.problem():
                self.check("did not start")  # a model's own message is the better reason
                output = f" (the last output was: {self._log.last_output})" if self._log.last_output else ""
                raise self.failure(f"did not start: {problem}{output}")
            with contextlib.suppress(OSError, MineDraftError):
                self.ask("health/ready", timeout=2)
                break
            time.sleep(0.02)
        try:
            self.ask(f"models/{self.model()}/generate", {"stream": False, "minedraft_health": True})
        except (OSError, MineDraftError) as error:
            raise self.failure(f"started but does not answer: {error}") from None
        self._ready = self.check("did not start")

    def check(self, what_failed: str) -> bool:
        """Reports the models' new log messages. Raises `StartupError` if the server has failed, else returns True."""
        status = self.process.poll()
        for kind, text in self._log.new_messages():
            if kind == "failure" and not self._ready:  # a later failure is a reload's, and is retried
                self._kill()  # otherwise it would go on loading the other models
                raise StartupError(text)
            self._report(text)
        if self._log.gpu_refusal and not self._ready:
            self._kill()
            raise GpuRefusedError(f"Triton cannot use the GPU: {self._log.gpu_refusal}")
        if status is not None:
            cause = None if self._ready else self._log.first_error or self._log.last_output
            raise self.failure(f"{what_failed}: {cause or f'it ended with status {status}'}")
        return True

    def failure(self, what_happened: str) -> StartupError:
        """Marks the server as failed and returns the error to raise. `stop` then kills it at once and keeps its log."""
        self._failed = True
        return StartupError(f"The server {what_happened}. Its log is {self.log}")

    def processes(self) -> dict[str, psutil.Process]:
        """The server's processes by model name. The server itself is under `tritonserver`."""
        server = psutil.Process(self.process.pid)
        return {"tritonserver": server, **model_processes(server.children())}

    def stop(self) -> None:
        try:
            if not self._failed:
                self.process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(2 * _EXIT_SECONDS)
        finally:
            self._kill()
            self._log.close()
            self._reserved_ports.close()
            for region in Path("/dev/shm").glob(f"{self._region_prefix}*"):
                region.unlink(missing_ok=True)
            if not self._failed:
                shutil.rmtree(self._scratch.path, ignore_errors=True)
            self._scratch.close()
            self._cleanup_process.kill()
            self._cleanup_process.communicate()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def running_server(
    deployment: Deployment,
    addresses: Addresses,
    report: Report,
    tritonserver: str | None = None,
    access: Access | None = None,
) -> Iterator[Server]:
    """Checks the deployment, starts a server for it, and yields the server once it is ready."""
    installation = find_installation(tritonserver)
    addresses.with_free_ports()
    deployment = run_preflight(deployment, report)
    report("starting tritonserver")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(installation, deployment, addresses, report, access=access))
        try:
            server.wait_until_ready()
        except GpuRefusedError as error:  # torch found the GPU, so this server was built for no CUDA or for another
            from minedraft.launch.preflight import with_host_transport  # imports transformers

            stack.close()
            report(f"{error}. Starting it again with KIND_MODEL instances and --transport host.")
            on_host = with_host_transport(deployment)
            server = Server(installation, on_host, addresses, report, access=access, gpu_instances=False)
            stack.enter_context(server).wait_until_ready()
        yield server


def _start_cleanup_process(process_group: int, region_prefix: str, scratch: Path) -> subprocess.Popen[bytes]:
    """Starts a shell that kills the server and removes its files when this process ends, even by SIGKILL."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _CLEANUP_SCRIPT, "minedraft-cleanup", str(process_group), region_prefix, scratch],
        stdin=subprocess.PIPE,  # closes when this process ends
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that a signal to this process's group does not kill it too
    )
