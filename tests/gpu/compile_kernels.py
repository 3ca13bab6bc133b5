"""Compiles every kernel, as the launchers call it, for GPUs that need not be there. Prints sizes as JSON."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from minedraft.runtime.gpu import attention, picking

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
compiled = []


def compile_in_place_of_running(kernel, *arguments, grid, warmup, **options):
    named = list(zip(kernel.params, arguments, strict=True))
    signature = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in named}
    constants = {each.name: value for each, value in named if each.is_constexpr}
    # As a launch would find them.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (each, value) in enumerate(named)
        if not (each.is_constexpr or each.do_not_specialize) and (torch.is_tensor(value) or value % 16 == 0 < value)
    }
    for name, target in TARGETS.items():
        result = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
        binary = result.asm["hsaco" if target.backend == "hip" else "cubin"]
        compiled.append(
            {"kernel": kernel.__name__, "target": name, "shared": result.metadata.shared, "bytes": len(binary)}
        )


def attend(dtype, tokens, group, head_dim, blocks, softcap, bounded):
    pages, ints = torch.zeros(1, 2, 16, head_dim, dtype=dtype), torch.zeros(tokens, dtype=torch.int32)
    queries, tables = torch.zeros(tokens, 2 * group * head_dim, dtype=dtype), torch.zeros(1, blocks, dtype=torch.int32)
    attention.attend(queries, pages, pages, ints, ints if bounded else None, ints, ints[:2], tables, 0, 0.1, softcap)
    return pages, ints, tables


JITFunction.run = compile_in_place_of_running
attend(torch.float16, tokens=1024, group=8, head_dim=512, blocks=64, softcap=0.0, bounded=False)  # the widest heads
pages, ints, tables = attend(torch.bfloat16, tokens=6, group=4, head_dim=128, blocks=512, softcap=30.0, bounded=True)
attention.store(pages[0, :, 0], pages[0, :, 0], pages, pages, ints, ints, tables)
picking.pick(torch.zeros(2, 151_936), torch.zeros(2, 5, dtype=torch.int32))
print(json.dumps(compiled))
