"""Measures the memory that a loaded worker's weights take."""

import ctypes
import gc

import psutil
import torch

from minedraft.runtime.memory import release_freed_memory

_PR_SET_THP_DISABLE = 41


def load_measured(load):
    """Returns `load()` and the bytes that it added: the process's own memory, and tensors in mapped files.

    It loads twice, because the first time also imports modules and starts libraries.
    """
    load()
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # huge pages would round each mapping up to 2 MB
    try:
        before = _bytes_in_use()
        worker = load()
        return worker, _bytes_in_use() - before
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def _bytes_in_use():
    gc.collect()  # finalisers leave more for the next collection
    release_freed_memory()
    maps = psutil.Process().memory_maps(grouped=False)
    files = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps if each.path.startswith("/")]
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.device.type == "cpu")
    spans = {(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors if each.is_contiguous()}
    mapped = covered = 0
    for start, end in sorted(spans):
        if end > covered and any(start in file for file in files):
            mapped, covered = mapped + end - max(start, covered), end
    return mapped + sum(each.anonymous for each in maps)
