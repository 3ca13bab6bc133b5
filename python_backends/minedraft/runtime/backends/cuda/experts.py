"""MoE experts in Triton: two grouped matrix products, the activation between them, and each token's weighted sum.

A tile is some of the pairs (token, choice) of one expert. The grid is sized for the worst case, and each program finds
its tile from counts on the device, so a CUDA graph can capture it. As in linear.py, an output is one chain of matrix
instructions over its inputs, whichever tile it is in.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from minedraft.runtime.backends.cuda import routing as routing_kernels
from minedraft.runtime.backends.cuda.linear import sum_dense
from minedraft.runtime.backends.cuda.properties import current_gpu
from minedraft.runtime.backends.experts import Activation, ExpertsBackend, LoadLinear, Routing
from minedraft.runtime.backends.linear import DenseLinearMethod
from minedraft.runtime.backends.weight_only import StoredLinear, can_stack

_TILES = ((64, 16), (64, 32), (64, 64), (128, 128))  # (outputs, pairs)
_TILE_INPUT_BYTES = 128
_COLUMNS = 1024  # for one program of an elementwise kernel


@triton.jit
def find_pairs(tile, order, starts, num_pairs, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, PAIRS: tl.constexpr):
    """Returns the tile's group, which is GROUPS or more if it has no work; its pairs; and their mask.

    Without `order`, pair p belongs to group p % GROUPS.
    """
    if order is None:
        tiles = tl.cdiv(num_pairs // GROUPS, PAIRS)
        group = tile // tiles
        pairs = (tile % tiles * PAIRS + tl.arange(0, PAIRS)) * GROUPS + group
        mask = pairs < num_pairs
    else:
        each = tl.arange(0, PADDED_GROUPS)
        firsts, ends = tl.load(starts + each, each < GROUPS, 0), tl.load(starts + each + 1, each < GROUPS, 0)
        tiles = tl.cdiv(ends - firsts, PAIRS)
        tile_ends = tl.cumsum(tiles, 0)
        group = tl.sum((tile_ends <= tile).to(tl.int32))
        first = tl.sum(tl.where(each == group, firsts + (tile - tile_ends + tiles) * PAIRS, 0))
        places = first + tl.arange(0, PAIRS)
        mask = places < tl.sum(tl.where(each == group, ends, 0))
        pairs = tl.load(order + places, mask, 0)
    return group, pairs.to(tl.int64), mask


@triton.jit
def compute_grouped_tile(
    x, weight, bias, out, order, starts, num_pairs, num_outputs, num_inputs,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr, sum_split: tl.constexpr,
):  # fmt: skip
    """Computes one tile of `out`, [pairs, outputs]. `weight` is [groups * outputs, inputs], in any format.

    `sum_split` reads that format, as in linear.py's `compute_tile`.
    """
    output_tiles = tl.cdiv(num_outputs, TILE_OUTPUTS)
    tile, output_tile = tl.program_id(0) // output_tiles, tl.program_id(0) % output_tiles
    group, pairs, mask = find_pairs(tile, order, starts, num_pairs, GROUPS, PADDED_GROUPS, TILE_PAIRS)
    if group >= GROUPS:
        return
    outputs = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    rows = group.to(tl.int64) * num_outputs + outputs % num_outputs
    x_rows = x + pairs // PAIRS_PER_ROW * num_inputs
    total = sum_split(weight, rows, num_inputs, x_rows, mask, 0, num_inputs, TILE_INPUTS, RAGGED)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    cells = pairs[None, :] * num_outputs + outputs[:, None]
    tl.store(out + cells, total, (outputs < num_outputs)[:, None] & mask[None, :])


@triton.jit(do_not_specialize=["num_pairs"])
def grouped_linear_kernel(
    x, weight, bias, out, order, starts, num_pairs, num_outputs, num_inputs,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr, TILE_INPUTS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    compute_grouped_tile(
        x, weight, bias, out, order, starts, num_pairs, num_outputs, num_inputs,
        GROUPS, PADDED_GROUPS, PAIRS_PER_ROW, TILE_OUTPUTS, TILE_PAIRS, TILE_INPUTS, RAGGED, sum_dense,
    )  # fmt: skip


@triton.jit
def activate_kernel(gate_up, out, width, slope, cubic, limit, offset, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(gate_up + 2 * row * width + columns, columns < width, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, columns < width, 0.0).to(tl.float32)
    gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    activated = gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + offset)
    tl.store(out + row * width + columns, activated, columns < width)


@triton.jit
def weighted_sum_kernel(outputs, weights, out, width, TOP_K: tl.constexpr, COLUMNS: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        output = tl.load(outputs + pair * width + columns, columns < width, 0.0).to(tl.float32)
        total = tl.fma(output, tl.load(weights + pair).to(tl.float32), total)
    tl.store(out + token * width + columns, total, columns < width)


def _empty_products(
    x: Tensor, weight: Tensor, _bias: Tensor | None, order: Tensor | None, _starts: Tensor | None, groups: int
) -> Tensor:
    return x.new_empty((len(x if order is None else order), len(weight) // groups))


@torch.library.custom_op("minedraft::grouped_linear", mutates_args=())
def grouped_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, order: Tensor | None, starts: Tensor | None, groups: int
) -> Tensor:
    """Multiplies each pair's row of `x` by its group's rows of `weight`. Returns [pairs, outputs].

    `order` and `starts` are those of `sort_by_expert`. `x` has a row for each pair, or for each token.
    """
    out = _empty_products(x, weight, bias, order, starts, groups)
    launch_grouped(grouped_linear_kernel, x, weight, bias, out, order, starts, groups)
    return out


def launch_grouped(
    kernel: Any,
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    out: Tensor,
    order: Tensor | None,
    starts: Tensor | None,
    groups: int,
) -> None:
    """Launches `grouped_linear_kernel`, or its like for another format of `weight`."""
    gpu = current_gpu()
    (pairs, outputs), inputs, size = out.shape, x.shape[1], x.element_size()
    tiles = _TILES[:-1] if size == 4 else _TILES  # float32 has no registers for the largest
    tile = next((each for each in tiles if each[1] * groups >= pairs), tiles[-1])
    max_tiles = min(pairs, groups + pairs // tile[1])
    tile_inputs, large = _TILE_INPUT_BYTES // size, tile == _TILES[-1]
    kernel[(max_tiles * triton.cdiv(outputs, tile[0]),)](
        *(x.contiguous(), weight, bias, out, order, starts, pairs, outputs, inputs, groups),
        *(triton.next_power_of_2(groups), pairs // len(x), *tile, tile_inputs, inputs % tile_inputs > 0),
        num_warps=8 if large else 4,
        num_stages=2 if gpu.is_amd or size == 4 else 3 if large else 5,
        **gpu.dot_options,
    )


def _half_as_wide(gate_up: Tensor, *_: object) -> Tensor:
    return gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))


@torch.library.custom_op("minedraft::activate", mutates_args=())
def activate(gate_up: Tensor, slope: float, cubic: float, limit: float, offset: float) -> Tensor:
    """Computes the `Activation` with these fields."""
    out = _half_as_wide(gate_up)
    grid = len(out), triton.cdiv(out.shape[1], _COLUMNS)
    activate_kernel[grid](gate_up, out, out.shape[1], slope, cubic, limit, offset, _COLUMNS)
    return out


def _empty_sums(outputs: Tensor, weights: Tensor) -> Tensor:
    return outputs.new_empty((len(weights), outputs.shape[1]))


@torch.library.custom_op("minedraft::weighted_sum", mutates_args=())
def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """Adds each token's rows of `outputs`, [pairs, hidden], times its `weights`, [tokens, top_k]."""
    out = _empty_sums(outputs, weights)
    grid = len(out), triton.cdiv(out.shape[1], _COLUMNS)
    weighted_sum_kernel[grid](outputs, weights.contiguous(), out, out.shape[1], weights.shape[1], _COLUMNS)
    return out


grouped_linear.register_fake(_empty_products)
activate.register_fake(_half_as_wide)
weighted_sum.register_fake(_empty_sums)


class StackedGroups(nn.Module):
    """Grouped matrices as one loaded layer, whose outputs are those of each group in turn.

    A method for quantised weights must have `apply_grouped`, which takes the layer and is otherwise `grouped_linear`.
    """

    def __init__(self, layer: Any, count: int) -> None:
        super().__init__()
        self.layer, self.count = layer, count

    def forward(self, x: Tensor, order: Tensor | None = None, starts: Tensor | None = None) -> Tensor:
        layer, grouping = self.layer, (order, starts, self.count)
        products: Tensor
        if isinstance(layer.method, DenseLinearMethod):
            products = grouped_linear(x, layer.weight, layer.bias, *grouping)
        else:
            products = layer.method.apply_grouped(layer, x, *grouping)
        return products


class SeparateGroups(nn.Module):
    """Has the interface of `StackedGroups`, for experts that cannot be one matrix. It reads `starts` on the host."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.count = len(self.layers)

    def forward(self, x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        rows = x[order // (len(order) // len(x))].split(starts.diff().tolist())
        products = torch.cat([layer(each) for layer, each in zip(self.layers, rows, strict=True)])
        return torch.empty_like(products).index_copy_(0, order.long(), products)


class TritonExperts(ExpertsBackend):
    def load(self, groups: Sequence[Sequence[nn.Module]], load_linear: LoadLinear) -> nn.Module:
        sources = [source for group in groups for source in group]
        if any(isinstance(each, StoredLinear) for each in sources) and not can_stack(sources):
            return SeparateGroups(map(load_linear, groups))
        return StackedGroups(load_linear(sources), len(groups))

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        choices: tuple[Tensor, Tensor] = routing_kernels.route(logits, bias, *routing)
        return choices

    def run_experts(
        self, gate_up: Any, down: Any, activation: Activation, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        order = routing_kernels.sort_by_expert(indices, down.count)
        total: Tensor = weighted_sum(down(activate(gate_up(x, *order), *activation), *order), weights)
        return total

    def multiply_groups(self, matrices: Any, x: Tensor) -> Tensor:
        products: Tensor = matrices(x.flatten(0, 1))
        return products.view(*x.shape[:2], -1)
