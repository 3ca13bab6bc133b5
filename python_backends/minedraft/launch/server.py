"""A tritonserver process: start it, follow its loading, and stop it without leaving anything behind."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from minedraft.errors import FAILURE_MARK, PROGRESS_MARK, MineDraftError, StartupError
from minedraft.launch.addresses import Addresses
from minedraft.launch.installation import Installation, find_installation
from minedraft.launch.repository import server_flags, write_repository
from minedraft.settings import Deployment

_EXIT_SECONDS = 5
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Report = Callable[[str], None]


def read_url(url: str, body: Any = None, timeout: float = 120) -> str:
    """GET, or POST of JSON, straight to the server even where a proxy is set."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with _DIRECT.open(
            urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=timeout
        ) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        with error:
            raise MineDraftError(error.read().decode(errors="replace") or str(error)) from None


class Server:
    """Running, though not yet ready, once it is made. Use it as a context manager."""

    def __init__(
        self,
        installation: Installation,
        source: Deployment | Path,
        addresses: Addresses,
        report: Report,
        flags: Sequence[str] = (),
    ) -> None:
        self.addresses = addresses.claimed()
        self._report = report
        self._scratch = Path(tempfile.mkdtemp(prefix="minedraft-"))
        self._region_prefix = f"minedraft_{secrets.token_hex(6)}_"
        self._failure: str | None = None
        self._keep_log = False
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
            "--model-load-thread-count=6",
            *self.addresses.flags(),
            *flags,
        ]
        with self.log.open("w") as log:
            # In a session of its own, so that Ctrl-C reaches only us and the stop is orderly.
            self.process = subprocess.Popen(
                command,
                env=installation.environment(self._scratch),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._unread = self.log.open(errors="replace")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self) -> None:
        http = self.addresses.url("http")
        while self.check("did not start"):
            with contextlib.suppress(OSError, MineDraftError):
                read_url(f"{http}/v2/health/ready", timeout=2)
                break
            time.sleep(0.1)
        try:
            read_url(f"{http}/v2/models/orchestrator/generate", {"stream": False, "minedraft_ping": True})
        except (OSError, MineDraftError) as error:
            self._keep_log = True
            raise StartupError(f"The server started but does not answer: {error}. Its log is {self.log}") from None
        self.check("did not start")

    def check(self, what_failed: str) -> bool:
        """Reports what the models have logged; raises if the server has failed."""
        status = self.process.poll()
        for line in self._unread:
            if match := re.search(f"({re.escape(PROGRESS_MARK)}|{re.escape(FAILURE_MARK)})(.*)", line):
                text = _unescape(match[2])
                if match[1] == FAILURE_MARK:
                    self._kill()  # or it would go on loading the other model
                    raise StartupError(text)
                self._report(text)
            elif "failed to load" in line or line.startswith("error"):
                self._failure = self._failure or _unescape(line.rpartition('] "')[2].strip()).splitlines()[0]
        if status is not None:
            self._keep_log = True
            raise StartupError(
                f"The server {what_failed}: {self._failure or f'it ended with status {status}'}. Its log is {self.log}"
            )
        return True

    def stop(self) -> None:
        try:
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2 * _EXIT_SECONDS)
        finally:
            self._kill()
            self._unread.close()
            for region in Path("/dev/shm").glob(f"{self._region_prefix}*"):
                region.unlink(missing_ok=True)
            if not self._keep_log:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _unescape(text: str) -> str:
    """Triton writes each message as a JSON string; `text` is the rest of one."""
    try:
        return str(json.loads(f'"{text.strip()}'))
    except ValueError:
        return text


@contextlib.contextmanager
def running_server(
    deployment: Deployment, addresses: Addresses, report: Report, tritonserver: str | None = None
) -> Iterator[Server]:
    """Checks the deployment, starts a server for it, and yields once that answers."""
    installation = find_installation(tritonserver)
    addresses.claimed()
    from minedraft.launch.preflight import prepare  # imports transformers, so the quick checks come first

    with Server(installation, prepare(deployment, report), addresses, report) as server:
        report("starting tritonserver")
        server.wait_until_ready()
        yield server
