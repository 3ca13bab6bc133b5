"""The main program of every rank but 0: loads its shard, then runs each pass that rank 0 sends."""

import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

import msgspec


def _listen(messages: "queue.SimpleQueue[bytes]") -> None:
    """Queues rank 0's messages. Exits the process when rank 0's pipe closes, even during a collective."""
    pipe = Connection(sys.stdin.fileno(), writable=False)
    try:
        while True:
            messages.put(pipe.recv_bytes())
    finally:
        os._exit(0)


def main(rank: int, folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # as Triton's own processes do, so that requests can finish
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages,), daemon=True).start()

    import torch

    from minedraft.runtime.distributed.group import TensorParallelGroup
    from minedraft.runtime.loader import load_model
    from minedraft.settings import WorkerSettings

    settings = msgspec.msgpack.decode(messages.get(), type=WorkerSettings)
    ranks = TensorParallelGroup(rank, settings.tensor_parallel_size, folder)
    try:
        model = load_model(settings, ranks=ranks)
    except Exception as error:
        ranks.report_failure(error)
        raise
    torch.set_num_threads(model.info.torch_threads)
    with torch.inference_mode():
        while True:
            model.follow(ranks, msgspec.msgpack.decode(messages.get()))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
