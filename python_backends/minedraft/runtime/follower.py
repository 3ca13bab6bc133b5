"""The program of a rank other than 0: it loads its shard, then repeats each pass that rank 0 announces."""

import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection

import msgspec


def _listen(messages: "queue.SimpleQueue[bytes]") -> None:
    """However rank 0 ends, its pipe closes, and this process ends too: even in the middle of a collective."""
    pipe = Connection(sys.stdin.fileno(), writable=False)
    try:
        while True:
            messages.put(pipe.recv_bytes())
    finally:
        os._exit(0)


def main(rank: int, folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # like Triton's own processes, so that open streams can finish
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages,), daemon=True).start()

    import torch

    from minedraft.runtime.layout import Span
    from minedraft.runtime.loading import load_model
    from minedraft.runtime.ranks import Ranks
    from minedraft.settings import WorkerSettings

    settings = msgspec.msgpack.decode(messages.get(), type=WorkerSettings)
    ranks = Ranks(rank, settings.tensor_parallel_size, folder)
    try:
        model = load_model(settings, ranks=ranks)
    except Exception as error:
        ranks.report_failure(error)
        raise
    torch.set_num_threads(model.info.torch_threads)
    with torch.inference_mode():
        while True:
            spans = msgspec.msgpack.decode(messages.get(), type=list[Span])
            tokens = torch.empty(sum(span.end - span.start for span in spans), dtype=torch.long, device=model.device)
            ranks.share(tokens)
            model.run(tokens, spans)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
