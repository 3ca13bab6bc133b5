"""The GPU kernel for the weights of quantised checkpoints: its values, its order of sums, and that it compiles."""

import re
from itertools import product

import pytest
import torch
from torch.nn import functional

from minedraft.runtime import loader
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cuda import dequantize, weight_only
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.backends.cuda.experts import SeparateGroups, TritonExperts
from minedraft.runtime.backends.cuda.properties import current_gpu
from minedraft.runtime.backends.cuda.routing import sort_by_expert
from minedraft.runtime.backends.cuda.weight_only import TritonWeightOnlyLinearMethod
from minedraft.runtime.backends.weight_only import StoredLinear
from minedraft.runtime.cuda_graphs.host_guard import run_on_device_alone
from support import gguf_files, models
from support.compiling import GPUS, assert_kernels_compile
from support.engines import load_worker
from support.interpreter import use_ordered_dot
from support.stored_weights import ENCODINGS, load, random_weight

pytestmark = pytest.mark.slow

METHOD = TritonWeightOnlyLinearMethod()


@pytest.fixture
def dtype(kernel_device):
    return torch.float16 if kernel_device == "cpu" else torch.bfloat16


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_kernel_decodes_every_weight_exactly(kernel_device, name):
    layer, exact = load(METHOD, [random_weight(name, 67, 264)], device=kernel_device)
    columns = torch.arange(3, 264, 17)  # one in each group of 16, at every place within a word
    assert torch.equal(layer(torch.eye(264, device=kernel_device)[columns]).T, exact[:, columns])


@pytest.mark.parametrize("name", ENCODINGS)
def test_long_tiles_and_scratch_memory_round_every_weight_alike(kernel_device, dtype, name):
    layer, exact = load(METHOD, [random_weight(name, 68, 384)], dtype=dtype, device=kernel_device)
    columns, scratch = torch.arange(3, 384, 25), torch.empty_like(exact, dtype=dtype)
    picks = torch.eye(384, dtype=dtype, device=kernel_device)[columns]
    assert torch.equal(layer(picks).T, exact[:, columns].to(dtype))
    dequantize.dequantize_into(scratch, dequantize.Weight.of(*dequantize.operands(layer.matrices[0]), 68))
    assert torch.equal(scratch, exact.to(dtype))


def test_a_layer_may_mix_formats_and_orders_of_inputs(kernel_device, dtype):
    weights = [random_weight("int4", 24, 192, act_order=True), random_weight("int6", 70, 192)]
    x, bias = randn(5, 192).to(kernel_device, dtype), randn(94).to(dtype)
    layer, exact = load(METHOD, weights, bias, dtype, kernel_device)
    expected = functional.linear(x.float(), exact.to(dtype).float(), bias.to(kernel_device).float())
    torch.testing.assert_close(layer(x), expected.to(dtype), atol=1e-3, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("inputs", [384, 1024], ids=["whole", "split"])
def test_a_row_has_the_same_bits_in_every_tile_and_through_scratch_memory(kernel_device, dtype, inputs, monkeypatch):
    use_ordered_dot(monkeypatch)
    layer, _ = load(METHOD, [random_weight("int4, zero points", 40, inputs)], dtype=dtype, device=kernel_device)
    x = randn(20, inputs).to(kernel_device, dtype)
    # A float32 result shows the sums before they are rounded.
    monkeypatch.setattr(weight_only, "_empty_output", lambda x, *_: x.new_empty(len(x), 40, dtype=torch.float32))
    expected = layer(x[19:])
    own = current_gpu()
    older = own if own.is_amd else own._replace(capability=80)  # which has a tile of its own
    cases = (own, 32, layer.arrivals), (own, 128, layer.arrivals), (own, 256, None), (older, 64, None)
    for gpu, tokens, arrivals in cases:
        plan = weight_only._plan(gpu, tokens, 40, inputs, 2)
        with monkeypatch.context() as patch:
            patch.setattr(weight_only, "_plan", lambda *_, plan=plan: plan)
            layer.arrivals = arrivals
            assert torch.equal(layer(x)[19:], expected), plan
    monkeypatch.setattr(weight_only, "_MAX_FUSED_TOKENS", 0)
    assert torch.equal(layer(x)[19:], expected)


@pytest.mark.parametrize(("name", "act_order"), [("mxfp4", False), ("fp8", False), ("int4", True)])
def test_experts_match_their_dequantised_weights_with_the_same_bits_alone(kernel_device, name, act_order, monkeypatch):
    use_ordered_dot(monkeypatch)
    weights = [random_weight(name, 40, 64, act_order=act_order, seed=seed) for seed in range(3)]
    biases, x = randn(3, 40).to(kernel_device), randn(4, 64).to(kernel_device)
    sources = [[StoredLinear("expert", *each, x.dtype).to(kernel_device)] for each in zip(weights, biases, strict=True)]
    groups = TritonExperts().load(sources, METHOD.load)
    assert isinstance(groups, SeparateGroups) == act_order
    indices = torch.tensor([[2, 0], [0, 2], [2, 1], [0, 2]], dtype=torch.int32, device=kernel_device)
    products = groups(x, *sort_by_expert(indices, 3)).view(4, 2, 40)
    exact = torch.stack([each.dequantize() for each in weights]).to(kernel_device)
    torch.testing.assert_close(products, torch.einsum("ti,tkoi->tko", x, exact[indices]) + biases[indices])
    assert torch.equal(groups(x[3:], *sort_by_expert(indices[3:], 3)), products[3])


@torch.inference_mode()
def test_a_gguf_model_gives_the_logits_of_its_dequantised_weights(kernel_device, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "time_passes", lambda *_: ())
    gguf_files.use_cache(monkeypatch, tmp_path)
    model = models.tiny_model(models.tiny_config(intermediate_size=96, num_hidden_layers=1, tie_word_embeddings=True))
    path, tokens = gguf_files.write_gguf(model, tmp_path / "tiny.gguf", "Q4_0"), torch.tensor([5, 9, 259])
    runner = load_worker(path, device=kernel_device, device_context={"backend": triton_backend()}, block_size=16).model
    logits = runner.run(tokens.to(kernel_device), [SequenceSpan(0, 3, [0], 3)]).logits
    torch.testing.assert_close(logits.cpu(), model(tokens[None]).logits[0], atol=1e-3, rtol=0)


@torch.inference_mode()
def test_graphs_of_quantised_layers_tables_and_experts_never_involve_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "time_passes", lambda *_: ())  # the meta device has no values for these two
    monkeypatch.setattr(loader, "probe", lambda *_: lambda *_: None)
    gguf_files.use_cache(monkeypatch, tmp_path)
    model = models.tiny_model(models.tiny_config("mixtral", intermediate_size=64, num_local_experts=4))
    site = {"device": torch.device("meta"), "backend": triton_backend(), "graphs": True}
    path = gguf_files.write_gguf(model, tmp_path / "tiny.gguf", "Q5_1")
    graphs = load_worker(path, device_context=site, dtype="auto", max_num_seqs=1, max_num_batched_tokens=2).model.graphs
    assert len(graphs)
    for key in graphs._replays:
        run_on_device_alone(lambda key=key: graphs.replay(key), site["device"])


def launch_layers():
    """Decoding in each way of finding levels and scales, and prefill in the way that needs the most registers."""
    cases = [(name, 1, 4096) for name in ("fp8", "int4, zero points", "int6")]
    for name, tokens, outputs in (*cases, *product(["int4, two levels"], (512, 4096), (4096, 24576))):
        layer, _ = load(METHOD, [random_weight(name, 64, 4096)], dtype=torch.bfloat16)
        x = torch.empty(tokens, 4096, dtype=torch.bfloat16)
        weight_only.weight_only_linear(x, *dequantize.operands(layer.matrices[0]), outputs, None, layer.arrivals)
    layer, _ = load(METHOD, [random_weight("mxfp4", 64, 2880)], dtype=torch.bfloat16)
    for tokens in (1, 2048):  # gpt-oss's experts
        x, order = torch.empty(tokens, 2880, dtype=torch.bfloat16), torch.zeros(4 * tokens, dtype=torch.int32)
        weight_only.grouped_weight_only_linear(x, *dequantize.operands(layer.matrices[0]), 5760, None, order, order, 32)


@pytest.mark.parametrize("gpu", GPUS)
def test_the_kernel_compiles_for_a_gpu_with_one_matrix_instruction(gpu):
    variants = assert_kernels_compile(launch_layers, weight_only, *[dequantize] * (gpu == "sm_90"), gpus=[gpu])
    names = {re.sub(r"m64n\d+k", "m64k", name) for each in variants for name in each["matrix_instructions"]}
    assert len(names) == 1, names
