"""The native kernels against plain torch, on every instruction set that this CPU can run."""

import pytest
import torch

from minedraft.protocol import Sampling
from minedraft.runtime.kernels import Kernels
from minedraft.runtime.native.build import INSTRUCTION_SETS, build, supported_instruction_sets
from minedraft.runtime.native.kernels import NativeKernels
from minedraft.runtime.native.linear import quantise
from minedraft.sampling.picking import Pick, pick_tokens
from support.attention import Case

FLOATS = [torch.float32, torch.bfloat16, torch.float16]

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")


@pytest.fixture(scope="module", params=supported_instruction_sets())
def kernels(request):
    torch.manual_seed(0)
    return NativeKernels(request.param, threads=3)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_instruction_set_compiles_without_torch(name):
    library = build(name).read_bytes()
    assert library.startswith(b"\x7fELF")
    assert b"libtorch" not in library and b"libgomp" not in library


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (64, 64), (130, 203)])
def test_linear_equals_torch(kernels, dtype, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    layer = kernels.linear(weight, bias, dtype)
    if dtype == torch.int8:
        codes, scale = quantise(weight)
        assert ((codes * scale[:, None] - weight).abs() <= scale[:, None] * 0.501).all()
        weight = codes * scale[:, None]
    else:
        weight = weight.to(dtype).float()
    for rows in (0, *range(1, 17), 27, 28, 29, 97, 200):
        x = torch.randn(rows, inputs).bfloat16().float()  # exact in a bf16 dot product too
        tolerance = 5e-3 if dtype == torch.int8 else 1e-4
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, weight, bias), atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_a_linear_row_has_the_same_bits_in_any_batch(kernels, dtype):
    layer, x = kernels.linear(torch.randn(70, 291), None, dtype), torch.randn(110, 291)
    whole = layer(x)
    for rows in (*range(1, 38), 96):
        assert torch.equal(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])


@pytest.mark.parametrize("small_l1", [False, True])
@pytest.mark.parametrize("spread", [0, 3, 60])
def test_bfloat16_weights_come_back_exactly(kernels, spread, small_l1, monkeypatch):
    """With more exponents than a slab's table holds, nearly every weight is a patch."""
    monkeypatch.setattr(kernels.library, "small_l1", small_l1)
    weight = (torch.randn(70, 291) * 2.0 ** torch.randint(-spread, spread + 1, (70, 291))).bfloat16()
    weight[3] = weight[:, 200] = 0
    layer = kernels.linear(weight, None, torch.bfloat16)
    for rows in (5, 11, 291):
        assert torch.equal(torch.cat([layer(x) for x in torch.eye(291).split(rows)]), weight.float().T)


def test_int8_sums_do_not_overflow(kernels):
    layer = kernels.linear(torch.ones(3, 16384), None, torch.int8)
    torch.testing.assert_close(layer(torch.full((2, 16384), 9.0)), torch.full((2, 3), 9.0 * 16384), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_equals_torch_on_ragged_batches(kernels, dtype):
    for seed in range(25):
        Case.random(seed).compare(kernels, dtype, 1e-5)


def test_attention_has_the_same_bits_however_a_sequence_is_chunked(kernels):
    for case in map(Case.random, range(10)):
        whole = case.run(kernels, case.pages(kernels, torch.bfloat16), [(0, len(case.qkv[0]))])
        pages = case.pages(kernels, torch.bfloat16)
        for position, expected in enumerate(whole):
            assert torch.equal(case.run(kernels, pages, [(position, position + 1)])[0], expected)


@pytest.mark.parametrize("size", [1, 3, 259, 5001])
def test_picking_equals_torch(kernels, size):
    scores = torch.randn(200, size + 2)[:, :size] * 3
    samplings = [
        Sampling(temperature=row % 3 * 0.6, seed=(row * 0x9E3779B97F4A7C15) % 2**64, choice=row % 4, top_k=row % 2 * 9)
        for row in range(200)
    ]
    picks = [Pick(sampling, 7 * row) for row, sampling in enumerate(samplings)]
    expected_tokens, expected_confidence = pick_tokens(Kernels(), scores.clone(), picks)
    tokens, confidence = pick_tokens(kernels, scores, picks)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(confidence, expected_confidence, atol=0.02, rtol=0)
