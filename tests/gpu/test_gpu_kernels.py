"""The kernels of the model's forward against plain torch."""

import pytest
import torch
from torch.nn import functional

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.cuda import attention, linear
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.layers.decoder import Rotation
from support.attention import Case
from support.interpreter import shorten_chunks

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FUSED = triton_backend().fused


def randn(*shape, dtype, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_close(got, expected, dtype):
    assert got.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(got.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_attention_and_the_kv_write_equal_torch_on_ragged_batches(kernel_device, kernel_dtype, seed):
    """Each seed and dtype has another shape, and each shape is compiled, so a GPU does not get more seeds."""
    seed += 6 * list(TOLERANCES).index(kernel_dtype)
    case = Case.random(seed, longest=20 if kernel_device == "cpu" else 700)
    case.compare(triton_backend(), kernel_dtype, TOLERANCES[kernel_dtype], kernel_device)


@pytest.mark.parametrize(("window", "scratch_bytes"), [(0, 1 << 20), (3, 1 << 20), (0, 16_000)])
def test_each_context_is_split_by_its_own_length(kernel_device, window, scratch_bytes, monkeypatch):
    """The long context has chunks of two sizes. A sequence that the scratch memory has no room for is not split."""
    merged, merge = [], attention.merge_kernel.run

    def record(*arguments, **options):
        merged.append((arguments[2][:, 2] > 0).tolist())
        merge(*arguments, **options)

    monkeypatch.setattr(attention.merge_kernel, "run", record)
    monkeypatch.setattr(attention, "_MAX_SCRATCH_BYTES", scratch_bytes)
    unit = shorten_chunks(monkeypatch, kernel_device, 32)
    case = Case.of([9, 18 * unit + 5, unit + 2], [2, 1, 4], KVCacheSpec(1, 16, window * unit), group=3)
    case.compare(triton_backend(), torch.float32, 2e-5, kernel_device, prefill=False)
    assert merged[0] == [False] * 2 + [True] + [scratch_bytes > 16_000] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "head_dim"), [(4, 128), (2, 256), (8, 512)])
def test_attention_equals_torch_in_real_shapes(group, head_dim):
    for new_tokens in ([1, 6, 40, 1], [1, 6, 1500, 700]):
        case = Case.of([9000, 2000, 3000, 701], new_tokens, KVCacheSpec(2, head_dim), group)
        case.compare(triton_backend(), torch.bfloat16, TOLERANCES[torch.bfloat16], "cuda:0", prefill=False)


@pytest.mark.parametrize("backend", [torch_backend, triton_backend])
def test_a_value_that_is_not_finite_reaches_only_the_tokens_that_see_it(kernel_device, backend):
    case = Case.of([5], [5], KVCacheSpec(1, 16), group=1)
    case.qkv[0][3, 2, 7] = torch.inf
    output = case.run(backend(), case.cache(backend(), torch.float32, kernel_device), [(0, 5)])
    assert output[:3].isfinite().all() and output[3:].isnan().all()


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [
        *((0, 8, 8), (1, 1, 1), (3, 259, 100), (150, 70, 64), (5, 70, 2048), (257, 9, 2048)),
        *((3, 8520, 24), (150, 72, 264)),  # for the TMA kernel; the first has more tiles than programs
    ],
)
def test_the_matrix_product_equals_torch(kernel_device, kernel_dtype, tokens, outputs, inputs):
    place = {"dtype": kernel_dtype, "device": kernel_device}
    x, weight = randn(1, tokens, inputs + 3, **place)[..., 3:], randn(outputs, inputs, **place) / inputs**0.5
    bias, arrivals = randn(outputs, **place), linear.new_arrivals(kernel_device)
    expected = functional.linear(x.double(), weight.double(), bias.double())
    assert_close(linear.linear(x, weight, bias, arrivals), expected, kernel_dtype)
    assert not arrivals.any()


@pytest.mark.parametrize("shape", [(1, 1), (7, 3, 24), (2, 2500)])
def test_the_norms_equal_torch(kernel_device, kernel_dtype, shape):
    place = {"dtype": kernel_dtype, "device": kernel_device}
    (x, residual), weight = randn(2, *shape, **place), randn(shape[-1], **place)

    def expected(x, weight):
        return functional.rms_norm(x.float(), shape[-1:], weight, 1e-3)

    assert_close(FUSED.rms_norm(x, None, 1e-3), expected(x, None), kernel_dtype)
    assert_close(FUSED.rms_norm(x, weight, 1e-3, 1.0), expected(x, weight.float() + 1), kernel_dtype)
    normed, total = FUSED.add_rms_norm(x, residual, weight, 1e-3)
    assert torch.equal(total, x + residual)
    assert_close(normed, expected(total, weight.float()), kernel_dtype)


@pytest.mark.parametrize("width", [1, 100, 1030])
def test_silu_and_mul_equals_torch(kernel_device, kernel_dtype, width):
    gate_up = randn(3, 2 * width, dtype=kernel_dtype, device=kernel_device) * 4
    gate, up = gate_up.float().chunk(2, dim=1)
    assert_close(FUSED.silu_and_mul(gate_up), functional.silu(gate) * up, kernel_dtype)


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "normed"), [(1, 1, 6, True), (3, 3, 80, False), (2, 4, 128, True)]
)
def test_head_norms_rotation_and_the_kv_write_equal_torch(
    kernel_device, kernel_dtype, kv_heads, group, head_dim, normed
):
    place, heads = {"dtype": kernel_dtype, "device": kernel_device}, group * kv_heads
    case = Case.of([9, 4], [3, 4], KVCacheSpec(kv_heads, head_dim), group, block_size=3)
    spans = [SequenceSpan(6, 9, case.tables[0], 0), SequenceSpan(0, 4, case.tables[1], 0)]
    qkv, weights = randn(7, heads + 2 * kv_heads, head_dim, **place), randn(2, head_dim, **place)
    angles = randn(7, 1, head_dim, **place)
    rotation = Rotation(angles.cos(), angles.sin())
    cache = case.cache(triton_backend(), kernel_dtype, kernel_device)
    metadata = AttentionMetadata.of(spans, torch.device(kernel_device))
    got = FUSED.rotate_and_store(cache, metadata, qkv, rotation, tuple(weights) if normed else None, 1e-3)

    *queries_and_keys, values = qkv.float().split([heads, kv_heads, kv_heads], dim=1)
    queries, keys = (
        rotation.apply(functional.rms_norm(each, [head_dim], weight, 1e-3) if normed else each)
        for each, weight in zip(queries_and_keys, weights.float(), strict=True)
    )
    expected = case.cache(torch_backend(), torch.float32, kernel_device)
    torch_backend().attention.store(expected, metadata, keys, values)
    assert_close(got, queries, kernel_dtype)
    for written, reference in ((cache.keys, expected.keys), (cache.values, expected.values)):
        assert_close(written.nan_to_num(99), reference.nan_to_num(99), kernel_dtype)
