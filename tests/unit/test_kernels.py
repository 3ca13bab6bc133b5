"""The native kernels against plain torch, on every instruction set that this CPU can run."""

import random

import pytest
import torch

from minedraft.protocol import Sampling
from minedraft.runtime.attention import Pages, attend
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.linear import PackedLinear, quantise
from minedraft.runtime.memory import Arena
from minedraft.runtime.native.build import INSTRUCTION_SETS, build, supported_instruction_sets
from minedraft.runtime.native.kernels import Kernels
from minedraft.sampling.picking import Pick, pick_tokens

FLOATS = [torch.float32, torch.bfloat16, torch.float16]

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")


@pytest.fixture(scope="module", params=supported_instruction_sets())
def kernels(request):
    torch.manual_seed(0)
    return Kernels(request.param, threads=3)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_instruction_set_compiles_without_torch(name):
    library = build(name).read_bytes()
    assert library.startswith(b"\x7fELF")
    assert b"libtorch" not in library and b"libgomp" not in library


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (64, 64), (130, 203)])
def test_linear_equals_torch(kernels, dtype, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    layer = PackedLinear(kernels, weight, bias, dtype)
    if dtype == torch.int8:
        codes, scale = quantise(weight)
        assert ((codes * scale[:, None] - weight).abs() <= scale[:, None] * 0.501).all()
        weight = codes * scale[:, None]
    else:
        weight = weight.to(dtype).float()
    for rows in (0, *range(1, 15), 97, 200):
        x = torch.randn(rows, inputs).bfloat16().float()  # exact in a bf16 dot product too
        tolerance = 5e-3 if dtype == torch.int8 else 1e-4
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, weight, bias), atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_a_linear_row_has_the_same_bits_in_any_batch(kernels, dtype):
    layer, x = PackedLinear(kernels, torch.randn(100, 96), None, dtype), torch.randn(110, 96)
    whole = layer(x)
    for rows in range(1, 14):
        assert torch.equal(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])


def test_int8_sums_do_not_overflow(kernels):
    layer = PackedLinear(kernels, torch.ones(3, 16384), None, torch.int8)
    torch.testing.assert_close(layer(torch.full((2, 16384), 9.0)), torch.full((2, 3), 9.0 * 16384), rtol=1e-3, atol=0)


def random_attention(seed, dtype):
    chance = random.Random(seed)
    kv_heads, group = chance.randint(1, 3), chance.randint(1, 5)
    head_dim, block_size = chance.choice([6, 16, 24, 64, 80]), chance.choice([1, 3, 4, 16, 20, 32])
    lengths = [chance.randint(2, 70) for _ in range(chance.randint(1, 4))]
    count = sum(-(-length // block_size) for length in lengths)
    order = iter(chance.sample(range(count), count))
    tables = [[next(order) for _ in range(-(-length // block_size))] for length in lengths]
    window = chance.choice([0, 0, 1, 5, 33])

    def pages():
        made = Pages.allocate((count, kv_heads, block_size, head_dim), window, dtype, torch.device("cpu"), Arena())
        for tensor in (made.keys, made.values):
            tensor.fill_(torch.nan)  # a slot that was never written must never count
        return made

    qkv = [torch.randn(length, kv_heads * (group + 2), head_dim) for length in lengths]
    cuts = [chance.randint(1, length - 1) for length in lengths]
    return pages, tables, qkv, cuts, (head_dim**-0.5, chance.choice([0.0, 2.0]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_equals_torch_on_ragged_batches(kernels, dtype):
    for seed in range(25):
        pages, tables, qkv, cuts, options = random_attention(seed, dtype)
        ours, reference = pages(), pages()
        for bounds in ([(0, cut) for cut in cuts], [(cut, len(each)) for cut, each in zip(cuts, qkv, strict=True)]):
            layout = Layout.of([Span(*bound, table, 0) for bound, table in zip(bounds, tables, strict=True)])
            packed = torch.cat([each[start:end] for (start, end), each in zip(bounds, qkv, strict=True)])
            expected = attend(None, reference, layout, packed, *options)
            torch.testing.assert_close(attend(kernels, ours, layout, packed, *options), expected, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(
            (ours.keys, ours.values), (reference.keys, reference.values), atol=0, rtol=0, equal_nan=True
        )


def test_attention_has_the_same_bits_however_a_sequence_is_chunked(kernels):
    for seed in range(10):
        pages, (table, *_), (qkv, *_), _, options = random_attention(seed, torch.bfloat16)
        whole = attend(kernels, pages(), Layout.of([Span(0, len(qkv), table, 0)]), qkv, *options)
        pool = pages()
        for position in range(len(qkv)):
            one = attend(
                kernels,
                pool,
                Layout.of([Span(position, position + 1, table, 0)]),
                qkv[position : position + 1],
                *options,
            )
            assert torch.equal(one[0], whole[position])


@pytest.mark.parametrize("size", [1, 3, 259, 5001])
def test_picking_equals_torch(kernels, size):
    scores = torch.randn(200, size + 2)[:, :size] * 3
    samplings = [
        Sampling(temperature=row % 3 * 0.6, seed=(row * 0x9E3779B97F4A7C15) % 2**64, choice=row % 4, top_k=row % 2 * 9)
        for row in range(200)
    ]
    picks = [Pick(sampling, 7 * row) for row, sampling in enumerate(samplings)]
    expected_tokens, expected_confidence = pick_tokens(None, scores.clone(), picks)
    tokens, confidence = pick_tokens(kernels, scores, picks)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(confidence, expected_confidence, atol=0.02, rtol=0)
