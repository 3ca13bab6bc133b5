"""The integer kernels against the weights that they stand for, and the cache of quantised weights."""

import errno
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.cpu.quant_cache import WeightCache
from minedraft.runtime.backends.cpu.quant_linear import QuantizedLinearMethod, Quantizer
from minedraft.runtime.backends.cpu.quant_matrix import QuantizedMatrix

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")

# The relative error of Gaussian weights. Ideal scalar quantisers reach 0.097, 0.050, 0.025 and 0.006.
ERRORS = {4: 0.1, 5: 0.052, 6: 0.031, 8: 0.008}
KERNELS = [
    pytest.param(name, marks=[pytest.mark.slow] * name.endswith("emulated")) for name in supported_instruction_sets()
]


@pytest.fixture(scope="module", params=KERNELS)
def library(request):
    return Library(request.param, threads=3)


@pytest.fixture(scope="module")
def avx2():
    return Library("avx2", threads=1)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def source_layer(weight, bias=None):
    source = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    source.weight = nn.Parameter(weight, requires_grad=False)
    source.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return source


def method(library, bits=8):
    return QuantizedLinearMethod(Quantizer(library, None), "layer", bits)


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 512), (131, 449), (64, 384), (37, 150)])
def test_a_layer_multiplies_by_its_rounded_weights_with_the_same_bits_on_any_cpu(library, avx2, bits, outputs, inputs):
    weight, bias, x = randn(outputs, inputs), randn(outputs, seed=1), randn(19, inputs, seed=2)
    layer, other = (method(each, bits).load([source_layer(weight, bias)]) for each in (library, avx2))
    rounded = layer.packed.matrix.rows(torch.arange(outputs))
    assert error(rounded, weight) < ERRORS[bits]
    assert error(layer(x), x @ rounded.T + bias) < ERRORS[8]
    assert torch.equal(layer.packed.matrix.data, other.packed.matrix.data)
    assert torch.equal(layer(x), other(x))


@pytest.mark.parametrize("bits", ERRORS)
def test_a_rows_bits_do_not_depend_on_the_other_rows(library, bits):
    layer, x = method(library, bits).load([source_layer(randn(70, 300))]), randn(150, 300, seed=1)
    alone = torch.cat([layer(row[None]) for row in x])
    for count in (0, *range(2, 15), 16, 17, 33, 144, 150):
        assert torch.equal(layer(x[:count]), alone[:count]), count


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("bits", ERRORS)
def test_a_large_layer_has_the_same_bits_with_any_threads(name, avx2, bits):
    # A block spans several of AMX's slabs, and ends in a short group. With 16 threads its rows are divided too.
    weight, bias, x = randn(200, 2350), randn(200, seed=1), randn(75, 2350, seed=2)
    expected = method(avx2, bits).load([source_layer(weight, bias)])(x)
    for threads in (1, 3, 16):
        layer = method(Library(name, threads=threads), bits).load([source_layer(weight, bias)])
        for count in (7, 32, 49, 75):
            assert torch.equal(layer(x[:count]), expected[:count]), (threads, count)


def test_the_largest_products_do_not_saturate(library):
    # A row with one nonzero value is rotated to the largest level everywhere.
    layer = method(library).load([source_layer(torch.eye(256)[:64])])
    torch.testing.assert_close(layer(torch.eye(256)[:20]), torch.eye(64)[:20], atol=0.005, rtol=0)


@pytest.mark.parametrize(("bits", "byte"), [(4, 0x77), (4, 0xFF), (5, 0xFF), (6, 0x00), (6, 0xFF)])
def test_the_largest_levels_do_not_overflow_16_bit_sums(library, avx2, bits, byte):
    # Every weight is at one extreme. Rows with few nonzero values are rotated to large values with runs of one sign.
    sparse = randn(40, 256, seed=1) * (torch.arange(256) % 32 == 0) * (randn(40, 256, seed=2) > 0.5)
    x = torch.cat([torch.eye(256)[:1], -torch.eye(256)[:1], sparse])
    layer, other = (method(each, bits).load([source_layer(randn(64, 256).sign())]) for each in (library, avx2))
    for each in (layer, other):
        each.packed.matrix.data[-64 * 256 * bits // 8 :] = byte
    # Equal inputs have equal rounding errors, which add up.
    assert error(layer(x), x @ layer.packed.matrix.rows(torch.arange(64)).T) < 0.015
    assert torch.equal(layer(x), other(x))


def test_outliers_keep_the_other_inputs_precise(library):
    weight, x = randn(64, 512), randn(8, 512, seed=1)
    weight[:, 7] /= 300
    x[:, 7] *= 300
    assert error(method(library).load([source_layer(weight)])(x), x @ weight.T) < 0.02


def test_a_neuron_with_outlying_gate_and_up_weights_gets_more_precise_down_weights(avx2):
    gate, up, down = randn(512, 64), randn(512, 64, seed=1), randn(64, 512, seed=2)
    gate[7] *= 4
    up[7] *= 4
    rounded = Quantizer(avx2, None).matrix("down_proj", [down], 4, (gate, up)).rows(torch.arange(64))
    assert error(rounded[:, 7], down[:, 7]) < ERRORS[4] / 5 and error(rounded, down) < 1.3 * ERRORS[4]


def test_a_large_input_is_recognised_by_its_small_column_in_the_last_of_merged_layers(avx2):
    keys, values, x = randn(128, 512), randn(64, 512, seed=1), randn(8, 512, seed=2)
    values[:, [7, 300]] /= 4
    x[:, [7, 300]] *= 40
    expected = x @ values.T
    merged, as_one = ([source_layer(each) for each in parts] for parts in ([keys, values], [torch.cat([keys, values])]))
    errors = [error(method(avx2, 5).load(sources)(x)[:, 128:], expected) for sources in (merged, as_one)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("value", [0.0, -1.0, 1e30])
def test_equal_gains_or_a_last_part_of_zeros_change_no_scale(avx2, value):
    weight, quantizer = randn(64, 512), Quantizer(avx2, None)
    for parts, gains in (([weight], torch.full((512,), value)), ([weight, torch.zeros(64, 512)], None)):
        rounded = quantizer.matrix("layer", parts, 8, gains=gains).rows(torch.arange(64))
        assert error(rounded, weight) < ERRORS[8]


def test_zeros_stay_zero_and_values_that_are_not_finite_reach_only_their_outputs(library):
    weight, x = randn(4, 100), randn(4, 100, seed=1)
    weight[0], x[0], x[1, 5], x[2, 5] = 0, 0, torch.nan, torch.inf
    y = method(library, 4).load([source_layer(weight)])(x)
    assert not y[0].any() and y[3, 0] == 0 and y[3].isfinite().all() and not y[1:3].isfinite().any()
    weight[2, 9] = torch.nan
    assert method(library, 4).load([source_layer(weight)])(x[3]).isnan().tolist() == [False, False, True, False]


def test_merged_transposed_and_narrow_sources_give_the_same_matrix(avx2):
    # There are several chunks, which end inside the parts. Columns have equal norms in any part, so the scales agree.
    weight, x = (randn(4200, 600).sign() * randn(4200, 1, seed=2)).bfloat16(), randn(2, 600, seed=1)
    expected = method(avx2).load([source_layer(weight.float())])(x)
    assert error(expected, x @ weight.float().T) < 0.012
    assert torch.equal(method(avx2).load([source_layer(part) for part in weight.split([100, 4000, 100])])(x), expected)
    transposed = Conv1D(4200, 600).requires_grad_(False)
    transposed.weight[:] = weight.T
    assert torch.equal(method(avx2).load([transposed])(x), expected)


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
def test_shards_make_up_the_whole_layer(avx2, style):
    weight, bias, x = randn(24, 200), 9 * randn(24, seed=1), randn(3, 200, seed=2)
    outputs = []
    for rank in range(2):
        source, shards = source_layer(weight, bias), method(avx2)
        shards.shard(source, style, rank, 2)
        outputs.append(shards.load([source])(x if style == "colwise" else x.chunk(2, dim=1)[rank]))
    assert error(torch.cat(outputs, dim=1) if style == "colwise" else sum(outputs), x @ weight.T + bias) < 0.012


def test_a_row_outside_an_embedding_table_is_an_error(avx2):
    matrix = Quantizer(avx2, None).matrix("table", [randn(10, 8)], 6)
    for index in (-1, 10):
        with pytest.raises(IndexError):
            matrix.rows(torch.tensor([3, index]))


class Cached:
    """Starts with one matrix and a cache. `start` returns whether the matrix had to be quantised."""

    def __init__(self, folder, library, monkeypatch):
        self.library, self.weight, self.fills = library, randn(256, 256), 0
        self.folder, self.checkpoint = folder / "cache" / "model", folder / "model.safetensors"
        self.checkpoint.write_bytes(b"weights")
        self.expected = Quantizer(library, None).matrix("layer", [self.weight], 4).data
        fill = QuantizedMatrix.fill

        def counted(*arguments):
            self.fills += 1
            fill(*arguments)

        monkeypatch.setattr(QuantizedMatrix, "fill", counted)

    def quantizer(self, library=None):
        return Quantizer(library or self.library, WeightCache(self.folder, [self.checkpoint]))

    def start(self, library=None):
        before = self.fills
        assert torch.equal(self.quantizer(library).matrix("layer", [self.weight], 4).data, self.expected)
        return self.fills > before


@pytest.fixture
def cached(tmp_path, avx2, monkeypatch):
    return Cached(tmp_path, avx2, monkeypatch)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:5000] + bytes(8) + data[5008:], bytes.upper],
    ids=["emptied", "truncated", "a hole", "another key"],
)
@pytest.mark.parametrize("piece_bytes", [3000, 2 << 20])
def test_a_damaged_file_is_written_again(cached, damage, piece_bytes, monkeypatch):
    monkeypatch.setattr("minedraft.runtime.backends.cpu.quant_cache._PIECE_BYTES", piece_bytes)
    assert [cached.start(), cached.start()] == [True, False]
    file = cached.folder / "layer"
    file.write_bytes(damage(file.read_bytes()))
    assert [cached.start(), cached.start()] == [True, False]


def test_a_checkpoint_that_changed_is_quantised_again_even_with_its_old_size_and_date(cached):
    cached.start()
    before = cached.checkpoint.stat()
    while cached.checkpoint.stat().st_ctime_ns == before.st_ctime_ns:
        cached.checkpoint.write_bytes(b"WEIGHTS")
        os.utime(cached.checkpoint, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [cached.start(), cached.start()] == [True, False]
    assert not torch.equal(cached.quantizer().matrix("layer", [-cached.weight], 4).data, cached.expected)


@pytest.mark.parametrize("extra", ["factors", "gains"])
def test_a_matrix_is_quantised_again_if_its_inputs_are_estimated_in_another_way(cached, extra):
    cached.start()
    sizes = torch.ones(cached.weight.shape[1]).index_fill(0, torch.tensor([3]), 100)
    options = {extra: [sizes[:, None]] if extra == "factors" else sizes}
    expected = Quantizer(cached.quantizer().library, None).matrix("layer", [cached.weight], 4, **options).data
    assert not torch.equal(expected, cached.expected)
    assert torch.equal(cached.quantizer().matrix("layer", [cached.weight], 4, **options).data, expected)


def test_a_writer_that_was_killed_leaves_nothing_that_is_read_or_kept(cached, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", lambda *_: exit())
        cached.start()
    assert [cached.start(), cached.start()] == [True, False]
    assert {file.name for file in cached.folder.iterdir()} == {"layer", ".lock"}


def test_starts_at_the_same_time_leave_a_whole_file(cached):
    libraries = [Library("avx2", threads=1) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert any(list(threads.map(cached.start, libraries)))
    assert not cached.start()


@pytest.mark.parametrize("fault", ["nearly full", "full", "not a folder"])
def test_a_disk_that_refuses_gives_one_warning_and_the_same_weights(cached, monkeypatch, caplog, fault):
    if fault == "nearly full":
        usage = shutil.disk_usage(cached.checkpoint)._replace(free=1 << 20)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    elif fault == "full":
        cached.folder.mkdir(parents=True)
        (cached.folder / ".partial").symlink_to("/dev/full")
    else:
        cached.folder.parent.touch()
    quantizer = cached.quantizer()
    with caplog.at_level(logging.WARNING):
        for name in ("first", "second"):
            assert torch.equal(quantizer.matrix(name, [cached.weight], 4).data, cached.expected)
    (warning,) = caplog.messages
    reasons = {"nearly full": fault, "full": os.strerror(errno.ENOSPC), "not a folder": os.strerror(errno.ENOTDIR)}
    assert reasons[fault] in warning and "MINEDRAFT_WEIGHT_CACHE" in warning
    assert {file.name for file in cached.folder.glob("*")} <= {".lock"}
