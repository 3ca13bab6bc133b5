"""Quantised checkpoints' matrices: their readers, their layout, their shards, and the native kernel."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch.nn import functional

from minedraft.checkpoints.formats.ggml import read_blocks
from minedraft.checkpoints.formats.layers import read_layer
from minedraft.checkpoints.formats.stored import FormatError
from minedraft.checkpoints.quantisation import parse_scheme
from minedraft.errors import StartupError
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.linear import PackedWeights
from minedraft.runtime.backends.cpu.weight_only import CpuWeightOnlyLinearMethod
from minedraft.runtime.backends.weight_only import StoredLinear, WeightOnlyLinearMethod
from support.formats import FORMATS
from support.stored_weights import ALL_FORMATS, ENCODINGS, digest, load, random_weight, written_and_read

# compressed-tensors divides by NVFP4's global scale and we multiply by its inverse, so the last bits differ.
ROUNDED_DIFFERENTLY = ("ct-nvfp4",)


@pytest.fixture(scope="module", params=[name for name in supported_instruction_sets() if name != "amx_emulated"])
def library(request):
    return Library(request.param, threads=3)


@pytest.fixture
def method(library):
    return CpuWeightOnlyLinearMethod(library)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL_FORMATS)
def test_a_matrix_keeps_the_values_that_were_written(kind):
    stored, values = written_and_read(kind)
    if kind in ROUNDED_DIFFERENTLY:
        assert torch.allclose(stored.dequantize(), values, rtol=2**-21, atol=0)
    else:
        assert torch.equal(stored.dequantize(), values)
    layer, exact = load(WeightOnlyLinearMethod(), [stored])
    assert torch.equal(layer(torch.eye(stored.inputs)).T, exact)


def test_layers_that_other_libraries_wrote_have_the_values_that_those_read_back():
    with safe_open(Path(__file__).parents[1] / "fixtures/formats.safetensors", "pt") as file:
        written, tensors = json.loads(file.metadata()["formats"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    assert len(written) == 12
    for name, entry in written.items():
        own = {key.removeprefix(f"{name}/"): each for key, each in tensors.items() if key.startswith(f"{name}/")}
        if "blocks" in own:
            stored = read_blocks(own["blocks"], entry["config"]["type"], *entry["shape"])
        else:
            stored = read_layer(own, parse_scheme(entry["config"]), *entry["shape"])
        assert digest(stored.dequantize(getattr(torch, entry["dtype"]))) == entry["digest"], name


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_embedding_table_gives_its_rows_before_and_after_it_is_packed(name):
    stored, tokens = random_weight(name, 70, 72), torch.tensor([[69, 0], [64, 3]])
    layer, exact = load(WeightOnlyLinearMethod(), [stored])
    assert torch.equal(layer.rows(tokens), exact[tokens]) and torch.equal(stored.rows(tokens), exact[tokens])


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_kernel_matches_the_dequantised_weights_with_the_same_bits_in_any_batch(method, name):
    x, bias = randn(99, 328), randn(67)
    layer, exact = load(method, [random_weight(name, 67, 328)], bias)
    whole = layer(x)
    # FP8's inputs may be rounded to bfloat16, and the others' are rounded to 16-bit integers.
    assert error(whole, functional.linear(x, exact, bias)) < (3e-3 if name == "fp8" else 5e-5)
    for rows in range(8):
        assert torch.equal(layer(x[rows : 2 * rows]), whole[rows : 2 * rows])


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "int6"])
def test_the_kernel_rounds_no_weight(method, name):
    layer, exact = load(method, [random_weight(name, 40, 64)])
    assert torch.allclose(layer(torch.eye(64)).T, exact, rtol=3e-7, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("flush", [False, True])
def test_both_decodings_of_fp8_on_avx2_give_the_same_bits_even_if_the_process_flushes_subnormals(monkeypatch, flush):
    x, stored, layers = randn(23, 328), random_weight("fp8", 67, 328), []
    for fast in (False, True):
        monkeypatch.setattr("minedraft.runtime.backends.cpu.build._has_fast_subnormals", lambda fast=fast: fast)
        layers.append(load(CpuWeightOnlyLinearMethod(Library("avx2", threads=1)), [stored])[0])
    expected = layers[0](x)
    torch.set_flush_denormal(flush)
    try:
        for layer, rows in itertools.product(layers, (1, 2, 5, 8, 23)):
            assert torch.equal(layer(x[:rows]), expected[:rows])
        assert bool(torch.tensor(1e-30) * 1e-10) != flush  # the kernel restored the setting
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("small_l1", [False, True])
def test_packed_unquantised_weights_give_their_rows_back(library, dtype, small_l1, monkeypatch):
    monkeypatch.setattr(library, "small_l1", small_l1)
    weight = (randn(70, 301) * 10 ** (3 * randn(301)).clamp(max=3)).to(dtype)  # many exponents, so many patches
    packed = PackedWeights(library, weight, None, dtype)
    assert torch.equal(packed.rows(torch.arange(70).view(2, 35)), weight.float().view(2, 35, -1))
    with pytest.raises(IndexError, match="outside the 70 rows"):
        packed.rows(torch.tensor([70]))


def test_a_layer_may_mix_formats_and_orders_of_inputs(method):
    weights = [random_weight("int4", 24, 192, act_order=True, seed=seed) for seed in (0, 0, 1)]
    x, bias = randn(5, 192), randn(3 * 24 + 70)
    layer, exact = load(method, [*weights, random_weight("int6", 70, 192)], bias)
    assert [matrix.outputs for matrix in layer.matrices] == [48, 24, 70]
    assert error(layer(x), functional.linear(x, exact, bias)) < 5e-5


@pytest.mark.parametrize("name", ["fp8", "int4, zero points"])
def test_an_input_that_is_not_finite_reaches_only_its_own_row(method, name):
    x = randn(4, 192)
    layer, _ = load(method, [random_weight(name, 20, 192)])
    clean = layer(x)
    x[0, 130], x[1, 3], x[2] = torch.nan, torch.inf, 0
    outputs = layer(x)
    assert not outputs[:2].isfinite().any() and not outputs[2].any() and torch.equal(outputs[3], clean[3])


@pytest.mark.parametrize("name", ["int4, zero points", "int4, two levels", "int6", "mxfp4", "int8, by row"])
@pytest.mark.parametrize("inputs", [192, 512])
def test_shards_have_exactly_their_part_of_the_weights(name, inputs):
    stored, bias, method = random_weight(name, 24, inputs), randn(24), WeightOnlyLinearMethod()

    def shard(style, rank):
        source = StoredLinear("layer", stored, bias, torch.float32)
        method.shard(source, style, rank, 2)
        layer = method.load([source])
        return layer.matrices[0].dequantize(), layer.bias

    exact = stored.dequantize()
    for rank in range(2):
        weights, own_bias = shard("rowwise", rank)
        assert torch.equal(weights, exact.chunk(2, 1)[rank]) and torch.equal(own_bias, bias * (rank == 0))
    weights, own_bias = shard("colwise", 1)
    assert torch.equal(weights, exact[12:]) and torch.equal(own_bias, bias[12:])


def test_a_shard_that_would_cut_the_smallest_group_is_refused():
    source = StoredLinear("mlp.down_proj", random_weight("int4", 8, 96), None, torch.float32)
    with pytest.raises(StartupError, match="down_proj does not divide between 4 ranks: its groups of 32"):
        WeightOnlyLinearMethod().shard(source, "rowwise", 1, 4)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("awq", {"qzeros": None}, "lacks the tensor qzeros"),
        ("awq", {"qweight": torch.zeros(256, 3, dtype=torch.int32)}, r"qweight is \[256, 3\]"),
        ("gptq", {"g_idx": torch.zeros(256, dtype=torch.int32)}, "does not give each group 128 inputs"),
        ("fp8-block", {"weight_scale_inv": torch.ones(1, 3)}, "3 values for 256 weights"),
        ("fp8-block", {"weight": torch.full((16, 256), torch.nan).to(torch.float8_e4m3fn)}, "is NaN"),
        ("fp8-block", {"weight": torch.zeros(16, 256).to(torch.float8_e5m2)}, "has the type float8_e5m2"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale would go unused"),
    ],
)
def test_tensors_that_do_not_fit_their_format_are_refused(kind, change, message):
    tensors = {
        name: each for name, each in (FORMATS[kind].write(randn(16, 256))[0] | change).items() if each is not None
    }
    with pytest.raises(FormatError, match=message):
        read_layer(tensors, parse_scheme(FORMATS[kind].config), 16, 256).dequantize()
