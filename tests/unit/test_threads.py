"""Background threads at the end of the process."""

import subprocess
import sys

# The thread holds the last reference to the drafter, so it frees it, as it would a model's tensors.
_PROGRAM = """
import time
from minedraft.engine.drafter_client import DrafterClient

class Drafter:
    def __del__(self):
        time.sleep(0.2)
        print("freed")

client = DrafterClient(Drafter())
"""


def test_the_process_ends_only_after_the_drafters_thread():
    assert subprocess.check_output([sys.executable, "-c", _PROGRAM], text=True) == "freed\n"
