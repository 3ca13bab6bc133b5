"""A token's results have the same bits whatever else is in its pass.

The interpreter runs in float32, where no rounding to 16 bits can hide another order. A GPU runs in bfloat16.
"""

import pytest
import torch

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.runtime import loader
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.cuda import attention, linear, linear_tma
from minedraft.runtime.backends.cuda.backend import triton_backend
from support import models
from support.attention import Case
from support.engines import load_worker
from support.interpreter import shorten_chunks, use_ordered_dot

pytestmark = pytest.mark.slow

FAMILIES = {
    "qwen3": {},  # the fused forward
    "gemma2": {"sliding_window": 33},  # the generic forward, with soft caps
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
INTERPRETER_SIZES = {"intermediate_size": 128, "num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 16}
GPU_SIZES = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
GPU_SIZES |= {"head_dim": 128, "max_position_embeddings": 8192}


@pytest.fixture(autouse=True)
def ordered_dot(monkeypatch):
    use_ordered_dot(monkeypatch)


@pytest.fixture
def dtype(kernel_device):
    return torch.float32 if kernel_device == "cpu" else torch.bfloat16


def assert_same_bits(got, expected, what):
    assert expected.isfinite().all()
    torch.testing.assert_close(got, expected, atol=0, rtol=0, msg=lambda message: f"{what}: {message}")


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_a_models_logits_do_not_depend_on_the_pass(kernel_device, dtype, family, tmp_path, monkeypatch):
    on_gpu = kernel_device != "cpu"
    if family == "qwen3_moe" and not on_gpu:
        pytest.skip("test_expert_kernels.py has smaller models with experts, for the interpreter")
    monkeypatch.setattr(loader, "time_passes", lambda *_: ())
    config = models.tiny_config(family, **FAMILIES[family], **GPU_SIZES if on_gpu else INTERPRETER_SIZES)
    shorten_chunks(monkeypatch, kernel_device, 32)
    length, other_length = (4700, 600) if on_gpu else (35, 5)
    model = load_worker(
        models.save(models.tiny_model(config), tmp_path),
        device=kernel_device,
        device_context={"backend": triton_backend(), "graphs": True},
        **{"dtype": str(dtype).removeprefix("torch."), "block_size": 16, "max_model_len": length + 1},
        **{"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_kv_blocks": 400},
    ).model
    tokens = torch.randint(256, (length,), generator=torch.Generator().manual_seed(0)).to(kernel_device)

    def logits(start, end, beside=0, padded=False):
        """Of positions start..end, in a pass that first has `beside` tokens of another sequence."""
        spans = [SequenceSpan(0, beside, list(range(300, 400)), 0)] * bool(beside)
        spans.append(SequenceSpan(start, end, list(range(-(-end // 16))), end - start))
        inputs = torch.cat([tokens.flip(0)[:beside], tokens[start:end]])
        if padded:
            assert model.padded.fits(len(inputs), len(spans))
            return model.run(inputs, spans).logits.clone()
        metadata = AttentionMetadata.of(spans, model.device, len(model.info.groups))
        return model.forward(inputs, model.forward_context(metadata), None).logits

    prefill, start = logits(0, length), length - 5
    decode = torch.cat([logits(position, position + 1) for position in range(start, length)])
    assert_same_bits(decode, prefill[start:], "decode against prefill")
    assert_same_bits(logits(start, length), decode, "k + 1 tokens against 1")
    assert_same_bits(logits(start, length, beside=other_length), decode, "in a batch against alone")
    assert_same_bits(logits(start, length, beside=2, padded=True), decode, "padded against eager")
    for count in (30, 61, 100, 250, 400, 1000) if on_gpu else (11,):
        assert_same_bits(logits(length - count, length), prefill[-count:], f"a chunk of {count} against the whole")


@pytest.mark.parametrize("shape", [(70, 2048), (200, 100)])
def test_every_tile_and_both_ways_of_splitting_give_the_same_product(kernel_device, dtype, shape, monkeypatch):
    torch.manual_seed(0)
    dtype = torch.float16 if kernel_device == "cpu" else dtype  # float32 has only the small tiles
    x, weight = torch.randn(40, shape[1]).to(kernel_device, dtype), torch.randn(shape).to(kernel_device, dtype)
    # A float32 result shows the sums before they are rounded.
    monkeypatch.setattr(
        linear, "_empty_output", lambda x, weight: x.new_empty(len(x), len(weight), dtype=torch.float32)
    )
    expected = torch.cat([linear.linear(x[row : row + 1], weight, None, None) for row in (0, 39)])
    monkeypatch.setattr(linear, "_plan", linear._plan.__wrapped__)
    tiles = linear._AMD_TILES if linear.current_gpu().is_amd else linear._NVIDIA_TILES
    for tile in tiles[: None if shape[1] < 2048 and linear.current_gpu().capability == 90 else 5]:
        for name in ("_NVIDIA_TILES", "_AMD_TILES"):
            monkeypatch.setattr(linear, name, [tile])
        for arrivals in (None, linear.new_arrivals(kernel_device)):
            assert_same_bits(linear.linear(x, weight, None, arrivals)[::39], expected, f"tiles of {tile}")


def test_every_tile_of_the_tma_kernel_gives_the_other_kernels_product(kernel_device, monkeypatch):
    torch.manual_seed(0)
    dtype = torch.float16 if kernel_device == "cpu" else torch.bfloat16
    x, weight, bias = (torch.randn(shape).to(kernel_device, dtype) for shape in ((70, 328), (72, 328), (72,)))
    if not linear_tma.supports(linear.current_gpu(), weight):
        pytest.skip("the TMA kernel is for Hopper")
    monkeypatch.setattr(linear, "_empty_output", lambda x, _: x.new_empty(len(x), 72, dtype=torch.float32))
    with monkeypatch.context() as patch:
        patch.setattr(linear_tma, "supports", lambda *_: False)
        expected = linear.linear(x, weight, bias, None)
    for tile in linear_tma._TILES:
        smaller = tile._replace(stages=2)  # float32 outputs take the shared memory of the other stages
        monkeypatch.setattr(linear_tma, "_plan", lambda *_, tile=smaller: (tile, 1))
        assert_same_bits(linear.linear(x, weight, bias, None), expected, f"{tile}")


@pytest.mark.gpu
def test_splits_in_parallel_give_the_same_product_every_time():
    """A race between the programs of a tile would show only now and then."""
    x, weight = (torch.randn(rows, 8192, dtype=torch.bfloat16, device="cuda:0") for rows in (48, 960))
    arrivals = linear.new_arrivals(x.device)
    for turn in range(500):
        rolled = x.roll(turn, 1)  # so that partial sums left from the turn before are wrong
        assert torch.equal(linear.linear(rolled, weight, None, arrivals), linear.linear(rolled, weight, None, None))


@pytest.mark.parametrize("window", [0, 3])
def test_attention_gives_the_same_bits_split_or_whole_and_in_either_tile(kernel_device, dtype, window, monkeypatch):
    dtype = torch.float16 if kernel_device == "cpu" else dtype  # float32 has one tile
    unit, backend = shorten_chunks(monkeypatch, kernel_device, 64), triton_backend()
    edge = 18 * unit  # between two chunks of two units
    case = Case.of([edge + 4], [20], KVCacheSpec(1, 16 if kernel_device == "cpu" else 128, window * unit), group=4)
    cache = case.cache(backend, dtype, kernel_device)
    case.store_first_pass(cache)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "PREFILL_TOKENS", 0)
        patch.setattr(attention, "_MAX_SCRATCH_BYTES", 0)
        whole = case.run(backend, cache, [(edge - 16, edge + 4)])
    for start, end in ((-1, 2), (3, 4)):
        split = case.run(backend, cache, [(edge + start, edge + end)])
        assert_same_bits(split, whole[16 + start : 16 + end], "split against whole")
