"""The kernels for experts, attention sinks and latent attention: their values, their bits, and that they compile."""

import re

import pytest
import torch

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.runtime import loader
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cuda import attention, experts, routing
from minedraft.runtime.backends.cuda.backend import triton_backend
from support import models, sparse
from support.attention import Case
from support.compiling import GPUS, assert_kernels_compile
from support.engines import load_worker
from support.experts import ROUTINGS, RandomExperts, check_grouped_product, check_routing
from support.interpreter import shorten_chunks, use_ordered_dot

pytestmark = pytest.mark.slow

TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
LATENT = KVCacheSpec(1, 30, latent_dim=24)


@pytest.mark.parametrize(("count", "how"), ROUTINGS)
def test_routing_equals_torch(kernel_device, count, how):
    check_routing(triton_backend(), count, how, kernel_device)


def test_sorting_keeps_each_experts_pairs_in_order(kernel_device):
    indices = torch.randint(5, (370, 3), generator=torch.Generator().manual_seed(0)).to(kernel_device) % 3 * 2
    order, starts = routing.sort_by_expert(indices, 6)
    assert order.tolist() == indices.flatten().argsort(stable=True).tolist()
    assert starts.tolist() == [(indices < expert).sum() for expert in range(7)]


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (7, 3, 70, 37, 19)])
def test_experts_equal_their_definition(kernel_device, kernel_dtype, sizes):
    case, tolerance = RandomExperts(*sizes, kernel_dtype, kernel_device), TOLERANCES[kernel_dtype]
    torch.testing.assert_close(case.load(triton_backend())().float(), case.expected(), atol=tolerance, rtol=tolerance)


def test_a_product_for_each_head_equals_torch(kernel_device, kernel_dtype):
    check_grouped_product(triton_backend(), kernel_dtype, TOLERANCES[kernel_dtype], kernel_device)


def test_every_tile_of_the_grouped_product_gives_the_same_bits(kernel_device, monkeypatch):
    use_ordered_dot(monkeypatch)
    case = RandomExperts(4, 2, 150, 70, 20, torch.float16 if kernel_device == "cpu" else torch.bfloat16, kernel_device)
    empty = experts._empty_products  # a float32 result shows the sums before they are rounded
    monkeypatch.setattr(experts, "_empty_products", lambda x, *others: empty(x.float(), *others))

    def products(rows):
        order = routing.sort_by_expert(case.indices[rows], 4)
        return experts.grouped_linear(case.x[rows], case.matrices[0].flatten(0, 1), None, *order, 4)

    alone = products(slice(19, 20))
    for tile in experts._TILES:
        monkeypatch.setattr(experts, "_TILES", [tile])
        assert torch.equal(products(slice(20))[-2:], alone), tile


def test_attention_with_sinks_equals_torch(kernel_device, kernel_dtype):
    case = Case.of([19, 4], [3, 2], KVCacheSpec(2, 24, window=7), group=3, block_size=4).with_sinks()
    case.compare(triton_backend(), kernel_dtype, TOLERANCES[kernel_dtype], kernel_device, prefill=False)


@pytest.mark.parametrize("heads", [3, 20])
def test_latent_attention_equals_torch(kernel_device, kernel_dtype, heads):
    case = Case.of([19, 4], [3, 2], LATENT, heads, block_size=3)
    case.compare(triton_backend(), kernel_dtype, TOLERANCES[kernel_dtype], kernel_device, prefill=False)


@pytest.mark.gpu
def test_deepseeks_and_gpt_osss_attention_equal_torch_in_real_shapes():
    lengths = [5000, 2000, 701], [1, 6, 600]
    latent, sinks = Case.of(*lengths, KVCacheSpec(1, 576, latent_dim=512), 32), Case.of(*lengths, KVCacheSpec(2, 64), 8)
    for case in (latent, sinks.with_sinks()):
        case.compare(triton_backend(), torch.bfloat16, TOLERANCES[torch.bfloat16], "cuda:0", prefill=False)


@pytest.mark.parametrize("shape", [LATENT, KVCacheSpec(1, 16)], ids=["latent", "sinks"])
def test_attention_gives_the_same_bits_split_or_whole(kernel_device, shape, monkeypatch):
    use_ordered_dot(monkeypatch)
    length, backend = 3 * shorten_chunks(monkeypatch, kernel_device, 32) + 4, triton_backend()
    case = Case.of([length], [9], shape, group=3)
    case = case if shape.latent_dim else case.with_sinks()
    cache = case.cache(backend, torch.float32 if kernel_device == "cpu" else torch.bfloat16, kernel_device)
    case.store_first_pass(cache)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "PREFILL_TOKENS", 0)
        patch.setattr(attention, "_MAX_SCRATCH_BYTES", 0)
        whole = case.run(backend, cache, [(length - 9, length)])
    assert torch.equal(case.run(backend, cache, [(length - 1, length)]), whole[-1:])


def test_a_latent_that_is_not_finite_reaches_only_the_tokens_that_see_it(kernel_device):
    case, backend = Case.of([5], [5], LATENT, group=2), triton_backend()
    case.qkv[0][3, 2, 7] = torch.inf
    output = case.run(backend, case.cache(backend, torch.float32, kernel_device), [(0, 5)])
    assert output[:3].isfinite().all() and output[3:].isnan().all()


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
@torch.inference_mode()
def test_a_models_logits_equal_transformers_and_keep_their_bits_in_padded_passes(
    name, kernel_device, tmp_path, monkeypatch
):
    use_ordered_dot(monkeypatch)
    monkeypatch.setattr(loader, "time_passes", lambda *_: ())
    monkeypatch.setattr(loader, "probe", lambda *_: lambda *_: None)
    own = {"sliding_window": 3} if name == "gpt_oss" else {"first_k_dense_replace": 0, "n_routed_experts": 6}
    stock, tokens = sparse.tiny_model(name, num_hidden_layers=1, **own), torch.arange(5, 55, 10)
    site, limits = {"backend": triton_backend(), "graphs": True}, {"max_num_seqs": 1, "max_num_batched_tokens": 2}
    folder = models.save(stock, tmp_path)
    model = load_worker(folder, device=kernel_device, device_context=site, block_size=16, **limits).model

    def logits(start, end):
        span = SequenceSpan(start, end, [0], end - start)
        return model.run(tokens[start:end].to(kernel_device), [span]).logits.cpu().clone()

    assert model.padded.fits(2, 1) and not model.padded.fits(5, 1)
    whole = logits(0, 5)
    torch.testing.assert_close(whole, stock(tokens[None]).logits[0], atol=2e-3, rtol=0)
    assert torch.equal(logits(4, 5), whole[4:])


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_deepseek_and_gpt_oss():
    """One of eight ranks of DeepSeek-V3, and gpt-oss-20b, in decode and prefill."""
    ints, tables = torch.zeros(4096, dtype=torch.int32), torch.zeros(1, 2560, dtype=torch.int32)
    routing.route(torch.empty(6, 256), torch.empty(256), 8, True, True, 2.5, 8, 4)
    weights, indices = routing.route(empty(6, 32), None, 4, False, True, 1.0, 1, 1)
    _, starts = routing.sort_by_expert(indices, 32)
    for tokens in (6, 256, 512, 4096):
        order = ints.new_empty(4 * tokens)
        experts.grouped_linear(empty(tokens, 2880), empty(32 * 5760, 2880), empty(32 * 5760), order, starts, 32)
    experts.grouped_linear(empty(48, 256), empty(256 * 7168, 256), None, ints[:48], ints[:257], 256)
    experts.grouped_linear(empty(6 * 16, 128), empty(16 * 512, 128), None, None, None, 16)
    experts.activate(empty(24, 5760), 1.702, 0.0, 7.0, 1.0)
    experts.weighted_sum(empty(24, 2880), weights)

    rows, cache = empty(70_000, 1, 16, 576), empty(70_000, 8, 16, 64)
    indices = ints, None, ints[:2], tables
    attention.attend(empty(6, 16 * 576), rows.transpose(2, 3), rows[..., :512], *indices, 0, 0.1, 0.0, None, 64)
    for tokens in (6, 4096):
        attention.attend(empty(tokens, 64 * 64), cache, cache, *indices, 128, 0.1, 0.0, empty(64))


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_for_a_gpu_and_each_tile_sums_in_the_same_order(gpu):
    variants = assert_kernels_compile(launch_deepseek_and_gpt_oss, experts, routing, gpus=[gpu])
    assert {"attend_kernel", "merge_kernel"} <= {each["kernel"] for each in variants}
    products = [each for each in variants if each["kernel"] == "grouped_linear_kernel"]
    assert len({each["constants"]["TILE_PAIRS"] for each in products}) == len(experts._TILES)
    # The n of wgmma's shape is only how many columns it computes at once.
    assert len({re.sub(r"m64n\d+k", "m64k", name) for each in products for name in each["matrix_instructions"]}) == 1
