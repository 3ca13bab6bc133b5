"""Cleans up after a server if we are killed outright, and so cannot."""

import subprocess
from pathlib import Path

# Its input ends when we do, however that happens. A shell, since it costs nothing while it waits.
_SCRIPT = 'read -r _; kill -s KILL -- "-$1"; sleep 0.2; rm -rf -- /dev/shm/"$2"* "$3"'


class Guardian:
    def __init__(self, process_group: int, region_prefix: str, scratch: Path) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "minedraft-guardian", str(process_group), region_prefix, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that a signal to our group spares it
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()
