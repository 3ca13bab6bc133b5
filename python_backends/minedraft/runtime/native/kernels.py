"""The runtime's operations on the native kernels."""

import os

import torch
from torch import Tensor, nn

from minedraft.errors import StartupError
from minedraft.runtime.kernels import Kernels, token_rows
from minedraft.runtime.layout import Layout
from minedraft.runtime.native import abi
from minedraft.runtime.native.build import INSTRUCTION_SETS, KernelsUnavailableError, supported_instruction_sets
from minedraft.runtime.native.library import Library
from minedraft.runtime.native.linear import PackedLinear
from minedraft.runtime.pages import Pages


class NativeKernels(Kernels):
    packs_weights = True

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.library = Library(instruction_set, threads)
        self.description = f"native {instruction_set} kernels, {threads} thread{'s' * (threads > 1)}"
        self._call, self._team = self.library.functions, self.library.team

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
        return PackedLinear(self.library, weight, bias, dtype)

    def store(self, pages: Pages, layout: Layout, keys: Tensor, values: Tensor) -> None:
        keys, values = token_rows(keys.float()), token_rows(values.float())
        self._call.md_store(self._team, abi.Attention.of(pages), abi.Pass.of(layout), _heads(keys), _heads(values))

    def attend(
        self,
        pages: Pages,
        layout: Layout,
        queries: Tensor,
        scale: float,
        softcap: float = 0.0,
        bounds: Tensor | None = None,
    ) -> Tensor:
        rows, out = token_rows(queries.float()), torch.empty(queries.shape, dtype=torch.float32)
        attention = abi.Attention.of(pages, queries.shape[1], scale, softcap)
        self._call.md_attend(
            self._team, attention, abi.Pass.of(layout), _heads(rows), abi.address(bounds), out.data_ptr()
        )
        return out.to(queries.dtype)

    def pick(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        tokens, confidence = torch.empty(len(keys), dtype=torch.int32), torch.empty(len(keys), dtype=torch.float32)
        shape = (len(keys), scores.stride(0), scores.shape[1])
        self._call.md_pick(self._team, scores.data_ptr(), *shape, *map(abi.address, (keys, tokens, confidence)))
        return tokens.long(), confidence


def _heads(rows: Tensor) -> abi.Heads:
    return abi.Heads(rows.data_ptr(), rows.stride(0))


def best_kernels(threads: int) -> NativeKernels:
    """The fastest that this CPU and its compiler allow, or those that MINEDRAFT_KERNELS names."""
    supported = supported_instruction_sets()
    wanted = os.environ.get("MINEDRAFT_KERNELS", "")
    if wanted == "torch":
        raise KernelsUnavailableError("MINEDRAFT_KERNELS=torch")
    if wanted and wanted not in supported:
        choose = "choose avx512, avx512f, avx2 or torch"
        problem = "this CPU lacks those instructions" if wanted in INSTRUCTION_SETS else choose
        raise StartupError(f"MINEDRAFT_KERNELS={wanted}: {problem}.")
    failure = KernelsUnavailableError("this CPU has neither AVX-512 nor AVX2")
    for name in [wanted] if wanted else [name for name in supported if not name.endswith("emulated")]:
        try:
            return NativeKernels(name, threads)
        except KernelsUnavailableError as error:
            failure = error
    raise failure
