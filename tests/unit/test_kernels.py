"""The native kernels against plain torch, on every instruction set that this CPU can run."""

import random
from dataclasses import replace

import pytest
import torch

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.protocol import SamplingParams
from minedraft.runtime.backends.cpu.backend import CpuAttention, cpu_backend
from minedraft.runtime.backends.cpu.build import INSTRUCTION_SETS, build, supported_instruction_sets
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.layers.linear import load_linear
from support.attention import Case
from support.sampling import sample

FLOATS = [torch.float32, torch.bfloat16, torch.float16]

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")


@pytest.fixture(scope="module", params=supported_instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module")
def backend(instruction_set):
    torch.manual_seed(0)
    return cpu_backend(instruction_set, threads=3)


def make_linear(backend, weight, bias, dtype):
    source = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    source.weight = torch.nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        source.bias = torch.nn.Parameter(bias, requires_grad=False)
    return load_linear([source], backend, dtype)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_instruction_set_compiles_without_torch(name):
    library = build(name).read_bytes()
    assert library.startswith(b"\x7fELF")
    assert b"libtorch" not in library and b"libgomp" not in library


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (64, 64), (130, 203)])
def test_linear_equals_torch(backend, dtype, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    layer = make_linear(backend, weight, bias, dtype)
    weight = weight.to(dtype).float()
    for rows in (0, *range(1, 17), 27, 28, 29, 97, 300):
        x = torch.randn(rows, inputs).bfloat16().float()  # exact in a bf16 dot product too
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, weight, bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_linear_row_has_the_same_bits_in_any_batch(backend, dtype):
    layer, x = make_linear(backend, torch.randn(70, 291), None, dtype), torch.randn(110, 291)
    whole = layer(x)
    for rows in (*range(1, 38), 96):
        assert torch.equal(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])


@pytest.mark.parametrize("small_l1", [False, True])
@pytest.mark.parametrize("spread", [0, 3, 60])
def test_packing_bfloat16_weights_is_lossless(backend, spread, small_l1, monkeypatch):
    """With more exponents than a slab's table holds, nearly every weight is a patch."""
    monkeypatch.setattr(backend.cpu_library, "small_l1", small_l1)
    weight = (torch.randn(70, 291) * 2.0 ** torch.randint(-spread, spread + 1, (70, 291))).bfloat16()
    weight[3] = weight[:, 200] = 0
    layer = make_linear(backend, weight, None, torch.bfloat16)
    for rows in (5, 11, 291):
        assert torch.equal(torch.cat([layer(x) for x in torch.eye(291).split(rows)]), weight.float().T)


@pytest.mark.parametrize("small_l1", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1024, 520), (1100, 200)])
def test_wide_bfloat16_layers_have_the_same_bits_with_any_rows_and_threads(instruction_set, inputs, outputs, small_l1):
    """Several slabs and groups, so that one task unpacks for the next. Threads change how the work is divided."""
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) * 2.0 ** torch.randint(-12, 1, (outputs, inputs))).bfloat16()
    x, results = torch.randn(70, inputs).bfloat16().float(), []
    for threads in (1, 3, 40):
        threaded = cpu_backend(instruction_set, threads)
        threaded.cpu_library.small_l1 = small_l1
        layer = make_linear(threaded, weight, None, torch.bfloat16)
        results += [layer(x), torch.cat([layer(part) for part in x.split([1, 8, 16, 45])])]
    torch.testing.assert_close(results[0], x @ weight.float().T, atol=1e-4, rtol=1e-4)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.slow
def test_amx_sums_in_the_order_of_the_hardware():
    """For each 32 inputs it sums the even and the odd products apart, and then adds the two sums to the total."""
    torch.manual_seed(0)
    weight, x = torch.randn(20, 640).bfloat16(), torch.randn(5, 640).bfloat16().float()
    expected = torch.zeros(5, 20)
    for step in (x[:, None] * weight.float()).split(32, dim=2):  # products of bfloat16 values are exact
        even, odd = (sum(step[..., half::2].unbind(2)) for half in (0, 1))
        expected += even + odd
    assert torch.equal(make_linear(cpu_backend("amx_emulated", 2), weight, None, torch.bfloat16)(x), expected)


def long_case(seed):
    """A batch with the head and block sizes of real models, and several chunks of positions."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = KVCacheSpec(2, rng.choice([64, 128]), rng.choice([0, 0, 71]))
    group, lengths = rng.choice([1, 3]), [rng.randint(130, 170), rng.randint(2, 70)]
    blocks = rng.sample(range(22), 22)
    qkv = [torch.randn(length, 2 * (group + 2), shape.head_dim) for length in lengths]
    return Case(shape, group, 16, rng.choice([0.0, 2.0]), [blocks[:11], blocks[11:]], qkv, [n - 1 for n in lengths])


def with_bf16_products(backend):
    return replace(backend, attention=CpuAttention(backend.cpu_library, bf16_products=True))


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_equals_torch_on_ragged_batches(backend, instruction_set, dtype):
    rounds_weights = "amx" in instruction_set and dtype == torch.bfloat16
    for case in (*map(Case.random, range(25)), *map(long_case, range(3))):
        case.compare(backend, dtype, 1e-2 if rounds_weights else 1e-5)


def test_attention_with_bfloat16_products_is_close_to_torch(backend):
    for case in (*map(Case.random, range(12)), *map(long_case, range(3))):
        case.compare(with_bf16_products(backend), torch.bfloat16, 1e-2)


@pytest.mark.parametrize(("dtype", "bf16_products"), [(torch.bfloat16, 0), (torch.bfloat16, 1), (torch.float16, 0)])
def test_attention_has_the_same_bits_however_a_sequence_is_chunked(backend, dtype, bf16_products):
    backend = with_bf16_products(backend) if bf16_products else backend
    for case in (*map(Case.random, range(6)), *map(long_case, range(3))):
        length, rng = len(case.qkv[0]), random.Random(0)
        whole = case.run(backend, case.cache(backend, dtype), [(0, length)])
        cache, start = case.cache(backend, dtype), 0
        while start < length:
            end = min(length, start + rng.choice([1, 1, 2, 3, 5, 12, 17]))
            assert torch.equal(case.run(backend, cache, [(start, end)]), whole[start:end])
            start = end


@pytest.mark.parametrize(("dtype", "bf16_products"), [(torch.bfloat16, 0), (torch.bfloat16, 1), (torch.float16, 0)])
@pytest.mark.parametrize(("head_dim", "window"), [(64, 0), (128, 71), (96, 22)])
def test_attention_has_the_same_bits_with_any_block_size(backend, dtype, bf16_products, head_dim, window):
    """Blocks of 20 go through panels, and multiples of 16 are read directly. Unwritten slots hold NaN."""
    backend = with_bf16_products(backend) if bf16_products else backend
    lengths, new_tokens = [201, 150, 133, 65, 17, 2], [1, 2, 3, 5, 11, 1]

    def outputs(block_size):
        case = Case.of(lengths, new_tokens, KVCacheSpec(1, head_dim, window), 3, block_size)
        torch.manual_seed(0)
        case.qkv = [torch.randn_like(qkv) for qkv in case.qkv]
        cache = case.cache(backend, dtype)
        case.store_first_pass(cache)
        return case.run(backend, cache, list(zip(case.cuts, lengths, strict=True)))

    expected = outputs(20)
    for block_size in (16, 32, 48, 128):
        assert torch.equal(outputs(block_size), expected), block_size


@pytest.mark.parametrize("bf16_products", [False, True])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_nan_reaches_exactly_the_queries_that_see_it(backend, part, bf16_products):
    backend, case = with_bf16_products(backend) if bf16_products else backend, long_case(0)
    case.shape = case.shape._replace(window=0)
    clean = case.run(backend, case.cache(backend, torch.bfloat16), [(0, 90)])
    case.qkv[0][71, slice(-4, -2) if part == "key" else slice(-2, None)] = torch.nan
    got = case.run(backend, case.cache(backend, torch.bfloat16), [(0, 90)])
    assert torch.equal(got[:71], clean[:71]) and got[71:].isnan().all()


@pytest.mark.parametrize("size", [1, 3, 259, 5001])
def test_sampling_equals_torch(backend, size):
    scores = torch.randn(200, size + 2)[:, :size] * 3
    samplings = [
        SamplingParams(
            temperature=row % 3 * 0.6, seed=(row * 0x9E3779B97F4A7C15) % 2**64, choice=row % 4, top_k=row % 2 * 9
        )
        for row in range(200)
    ]
    positions = [7 * row for row in range(200)]
    expected_tokens, expected_confidence = sample(torch_backend(), scores.clone(), samplings, positions)
    tokens, confidence = sample(backend, scores, samplings, positions)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(confidence, expected_confidence, atol=0.02, rtol=0)


@pytest.mark.parametrize("size", [1, 259, 5001])
def test_penalties_have_the_same_bits_as_torch(backend, size):
    logits = torch.randn(40, size + 2)[:, :size] * 3
    logits[::3, 0] = -torch.inf
    counts, slots = (
        torch.randint(-8, 8, (9, size + 5), dtype=torch.int32).relu(),
        torch.randint(9, (40,), dtype=torch.int32),
    )
    penalties = torch.where(torch.rand(40, 3) < 0.4, torch.tensor([1.0, 0, 0]), torch.rand(40, 3) * 2)
    expected = logits.clone()
    torch_backend().sampling.apply_penalties(expected, counts, slots, penalties)
    backend.sampling.apply_penalties(logits, counts, slots, penalties)
    assert torch.equal(logits, expected)
