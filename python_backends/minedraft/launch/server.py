"""A tritonserver process: start it, follow its loading, and stop it without leaving anything behind."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from minedraft.errors import MineDraftError, StartupError
from minedraft.launch.access import Access
from minedraft.launch.addresses import Addresses
from minedraft.launch.guardian import Guardian
from minedraft.launch.http import read_url
from minedraft.launch.installation import Installation, find_installation
from minedraft.launch.log import Log
from minedraft.launch.repository import server_flags, write_repository
from minedraft.settings import OWNER_KEY_VARIABLE, Deployment

_EXIT_SECONDS = 5

Report = Callable[[str], None]


class Server:
    """Running, though not yet ready, once it is made. Use it as a context manager."""

    def __init__(
        self,
        installation: Installation,
        source: Deployment | Path,
        addresses: Addresses,
        report: Report,
        flags: Sequence[str] = (),
        access: Access | None = None,
    ) -> None:
        self.addresses = addresses.claimed()
        self.access = access or Access()
        self._report = report
        self._scratch = Path(tempfile.mkdtemp(prefix="minedraft-"))
        self._region_prefix = f"minedraft_{secrets.token_hex(6)}_"
        self._ready = self._failed = False
        self.log = self._scratch / "tritonserver.log"
        repository = source if isinstance(source, Path) else self._scratch / "models"
        if isinstance(source, Deployment):
            write_repository(source, repository)
            flags = [*server_flags(source), *flags]
        command = [
            str(installation.binary),
            f"--model-repository={repository}",
            f"--backend-directory={installation.backend_directory(self._scratch)}",
            f"--backend-config=python,shm-region-prefix-name={self._region_prefix}",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            "--disable-auto-complete-config",  # which would start each model's process twice
            "--model-load-thread-count=7",
            *self.addresses.flags(),
            *self.access.flags(),
            *flags,
        ]
        self._log = Log(self.log)
        with self.log.open("a") as log:
            # In a session of its own, so that Ctrl-C reaches only us and the stop is orderly.
            self.process = subprocess.Popen(
                command,
                env=installation.environment(self._scratch) | {OWNER_KEY_VARIABLE: self.access.owner_key},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._guardian = Guardian(self.process.pid, self._region_prefix, self._scratch)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def ask(self, route: str, body: Any = None, timeout: float = 120) -> str:
        """Over HTTP, as its owner."""
        return read_url(f"{self.addresses.url('http')}/v2/{route}", body, timeout, self.access.headers())

    def wait_until_ready(self) -> None:
        while self.check("did not start"):
            with contextlib.suppress(OSError, MineDraftError):
                self.ask("health/ready", timeout=2)
                break
            time.sleep(0.1)
        try:
            self.ask("models/orchestrator/generate", {"stream": False, "minedraft_health": True})
        except (OSError, MineDraftError) as error:
            raise self.failure(f"started but does not answer: {error}") from None
        self._ready = self.check("did not start")

    def check(self, what_failed: str) -> bool:
        """Reports what the models have logged; raises if the server has failed."""
        status = self.process.poll()
        for kind, text in self._log.news():
            if kind == "failure" and not self._ready:  # later it is a reload's, which is tried again
                self._kill()  # or it would go on loading the other model
                raise StartupError(text)
            self._report(text)
        if status is not None:
            cause = None if self._ready else self._log.first_error
            raise self.failure(f"{what_failed}: {cause or f'it ended with status {status}'}")
        return True

    def failure(self, what_happened: str) -> StartupError:
        """Its log is then kept, and it gets no time to stop."""
        self._failed = True
        return StartupError(f"The server {what_happened}. Its log is {self.log}")

    def processes(self) -> dict[str, psutil.Process]:
        """By model; the server itself is `tritonserver`."""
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
            for region in Path("/dev/shm").glob(f"{self._region_prefix}*"):
                region.unlink(missing_ok=True)
            if not self._failed:
                shutil.rmtree(self._scratch, ignore_errors=True)
            self._guardian.dismiss()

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
    """Checks the deployment, starts a server for it, and yields once that answers."""
    installation = find_installation(tritonserver)
    addresses.claimed()
    from minedraft.launch.preflight import prepare  # imports transformers, so the quick checks come first

    with Server(installation, prepare(deployment, report), addresses, report, access=access) as server:
        report("starting tritonserver")
        server.wait_until_ready()
        yield server


def model_processes(candidates: list[psutil.Process]) -> dict[str, psutil.Process]:
    """Those that run a Python-backend model, by its name."""
    found = {}
    for process in candidates:
        with contextlib.suppress(psutil.Error):
            if model := re.search(r"/(\w+)/\d+/model\.py", " ".join(process.cmdline())):
                found[model[1]] = process
    return found
