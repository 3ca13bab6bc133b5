"""`minedraft serve` as a process of its own, to be signalled and have its children killed."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import psutil

from minedraft.launch.http import Scrape, read_url
from minedraft.launch.server import model_processes
from minedraft.machine import is_alive
from minedraft_client import Client
from support.servers import MINEDRAFT

FREE_PORTS = [flag for service in ("http", "grpc", "metrics") for flag in (f"--{service}-port", "0")]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


class Serve:
    def __init__(self, folder, *flags, api_key=None):
        self.api_key, self._stderr = api_key, Path(folder) / "stderr"
        command = [*MINEDRAFT, "serve", *FREE_PORTS, *map(str, flags), *(["--api-key", api_key] if api_key else [])]
        with self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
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

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def processes(self):
        return model_processes(self.family())

    def model(self, name):
        return self.processes()[name]

    def regions(self):
        """Its files in /dev/shm."""
        (prefix,) = re.findall(r"shm-region-prefix-name=(\S+)", " ".join(self.model("orchestrator").parent().cmdline()))
        return list(Path("/dev/shm").glob(f"{prefix}*"))

    @contextlib.contextmanager
    def leaving_nothing(self):
        family, regions = self.family(), self.regions()
        assert len(family) > 4 and regions
        yield
        eventually(lambda: not any(map(is_alive, family)) and not any(region.exists() for region in regions), 20)
