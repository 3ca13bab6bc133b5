"""How attention is divided: a context into chunks, and a pass between the programs of `attend_kernel`.

Chunks lie at fixed positions, and are counted in units of UNIT positions. The first 16 are one unit long. After that
their length doubles every 8 chunks, so 32,768 positions have 40 chunks and 131,072 have 56.
"""

import triton
import triton.language as tl

UNIT = tl.constexpr(256)
MAX_SPLIT_TOKENS = tl.constexpr(64)  # a sequence with more tokens in the pass has enough tiles without splitting


def count_chunks(positions: int) -> int:
    last_unit = (positions - 1) // UNIT.value
    doublings = max(0, last_unit.bit_length() - 4)
    return int(8 * doublings + (last_unit >> doublings) + 1)


@triton.jit
def chunk_of(unit):
    doublings = 0
    for bit in tl.static_range(4, 16):  # up to 16,777,216 positions
        doublings += (unit >= (1 << bit)).to(tl.int32)
    return 8 * doublings + (unit >> doublings)


@triton.jit
def chunk_start(chunk):
    """The chunk's first position."""
    doublings = tl.maximum(chunk // 8 - 1, 0)
    return ((chunk - 8 * doublings) << doublings) * UNIT


@triton.jit
def find_work(
    program, positions, query_start_loc, num_sequences, window, extra_programs, max_splits, scratch_tokens,
    TILE_TOKENS: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """Assigns a tile of one sequence's tokens, and one split of their context, to `program`.

    Each sequence is split by its own length, so that programs have about equal work. That takes at most
    `extra_programs` more than there are tiles. A split sequence needs a row of scratch memory for each token.

    Returns the sequence, which is `num_sequences` or more if no work is left; the tile's index in it; the split; the
    number of splits; and the scratch row of the sequence's first token.
    """
    each = tl.arange(0, SEQUENCES)
    ends = tl.load(query_start_loc + each + 1, each < num_sequences, 0)
    tokens = ends - tl.load(query_start_loc + each, each < num_sequences, 0)
    lengths = tl.load(positions + ends - 1, tokens > 0, 0) + 1
    units = tl.cdiv(tl.where(window > 0, tl.minimum(lengths, window), lengths), UNIT)
    tiles = tl.cdiv(tokens, TILE_TOKENS)
    units_per_program = tl.maximum(tl.cdiv(tl.sum(tiles * units), extra_programs), 1)
    splits = tl.minimum(tl.cdiv(units, units_per_program), max_splits)
    scratch = tl.where((splits > 1) & (tokens <= MAX_SPLIT_TOKENS), tokens, 0)
    scratch_ends = tl.cumsum(scratch, 0)
    splits = tl.where((scratch > 0) & (scratch_ends <= scratch_tokens), splits, 1)

    programs = tiles * splits
    program_ends = tl.cumsum(programs, 0)
    sequence = tl.sum((program_ends <= program).to(tl.int32))
    own = each == sequence
    index = tl.sum(tl.where(own, program_ends - 1 - program, 0))  # backwards, since later tiles take longer
    num_splits = tl.maximum(tl.sum(tl.where(own, splits, 0)), 1)
    scratch_row = tl.sum(tl.where(own, scratch_ends - scratch, 0))
    return sequence, index // num_splits, index % num_splits, num_splits, scratch_row
