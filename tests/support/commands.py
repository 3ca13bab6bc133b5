"""Runs `minedraft serve` in a process of its own, so that a test can signal it and kill its children."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import psutil

from minedraft.launch.http import Scrape, read_url
from minedraft.launch.start_monitor import model_processes
from minedraft.machine import is_alive
from minedraft_client import Client
from support import gates
from support.servers import TRITONSERVER, eventually

FREE_PORTS = [flag for service in ("http", "grpc", "metrics") for flag in (f"--{service}-port", "0")]


class Serve:
    """Starts the command with gated workers, and waits for its ready line. Its files go in `folder`.

    `python` is the command that runs the interpreter, and `options` are for `subprocess.Popen`.
    """

    def __init__(self, folder, *flags, api_key=None, python=(sys.executable,), **options):
        self.api_key, self._stderr = api_key, Path(folder) / "stderr"
        self.verifier, self.drafter = gates.make_gates(folder)
        # With -P, the modules beside the script do not hide those of the standard library.
        command = [*python, "-P", gates.__file__, str(folder), "serve", *FREE_PORTS, *map(str, flags)]
        command += ["--api-key", api_key] if api_key else []
        command += ["--tritonserver", TRITONSERVER] if TRITONSERVER else []
        with self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, **options)
        self.ready_line = self.process.stdout.readline()
        assert self.ready_line.startswith("Ready"), self.log
        self.http, self.grpc, metrics, *openai = re.findall(r"\w+://[\w.:/]+\w", self.ready_line.partition("Try")[0])
        self.metrics, self.openai = metrics, openai[0] if openai else None
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    @property
    def log(self):
        return self._stderr.read_text()

    def client(self, url=None):
        return Client(url or self.grpc, api_key=self.api_key, timeout=120)

    def scrape(self):
        return Scrape(read_url(self.metrics))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def processes(self):
        return model_processes(self.descendants())

    def model(self, name):
        return self.processes()[name]

    def regions(self):
        """The server's shared-memory files in /dev/shm."""
        (prefix,) = re.findall(r"shm-region-prefix-name=(\S+)", " ".join(self.model("orchestrator").parent().cmdline()))
        return list(Path("/dev/shm").glob(f"{prefix}*"))

    @contextlib.contextmanager
    def leaving_nothing(self):
        """Checks that the server's processes and shared memory are gone after the block."""
        descendants, regions = self.descendants(), self.regions()
        assert len(descendants) > 4 and regions
        yield
        eventually(lambda: not any(map(is_alive, descendants)) and not any(region.exists() for region in regions), 20)
