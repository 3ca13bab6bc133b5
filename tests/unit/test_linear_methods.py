"""Choosing a linear method, and each method's load, shard and apply."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from minedraft.errors import StartupError
from minedraft.runtime.backends.cpu.backend import best_cpu_backend
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.linear import PackedLinearMethod
from minedraft.runtime.backends.linear import DenseLinearMethod, TransformersLinearMethod
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.layers.linear import load_linear, load_linear_layers, select_linear_method


class Int8Linear(nn.Linear):
    """A quantised layer in the style of transformers': a subclass with its own storage and forward."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.weight = nn.Parameter(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8), requires_grad=False)
        self.register_buffer("scale", torch.rand(outputs) / 127)

    def forward(self, x):
        return x @ self.weight.float().T * self.scale


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture(params=["torch", "native"])
def backend(request):
    torch.manual_seed(0)
    if request.param == "torch":
        return torch_backend()
    if not supported_instruction_sets():
        pytest.skip("this CPU has no AVX2")
    return best_cpu_backend(1)


def random_layer(layer_class, inputs, outputs):
    layer = Conv1D(outputs, inputs) if layer_class is Conv1D else layer_class(inputs, outputs)
    layer.requires_grad_(False).bias.normal_()
    return layer


def test_the_method_depends_on_the_weight_format_and_the_device(backend):
    dense = PackedLinearMethod if backend.packs_weights else DenseLinearMethod
    for source, expected in (
        (nn.Linear(2, 2), dense),
        (Conv1D(2, 2), dense),
        (Int8Linear(2, 2), TransformersLinearMethod),
    ):
        assert type(select_linear_method(source, backend, torch.float32)) is expected


@pytest.mark.parametrize("layer_class", [nn.Linear, Conv1D])
def test_merged_layers_give_their_outputs_concatenated_and_release_their_weights(backend, layer_class):
    sources, x = [random_layer(layer_class, 6, outputs) for outputs in (8, 3, 5)], torch.randn(1, 4, 6)
    expected = torch.cat([source(x) for source in sources], dim=-1)
    torch.testing.assert_close(load_linear(sources, backend, torch.float32)(x), expected)
    assert all(source.weight is None for source in sources)


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
@pytest.mark.parametrize("layer_class", [nn.Linear, Conv1D, DoubledLinear])
def test_loaded_shards_combine_to_the_whole_layers_output(backend, layer_class, style):
    whole, x, outputs = random_layer(layer_class, 6, 9), torch.randn(4, 6), []
    method = select_linear_method(whole, backend, torch.float32)
    for rank in range(3):
        source = copy.deepcopy(whole)
        method.shard(source, style, rank, 3)
        outputs.append(method.apply(method.load([source]), x if style == "colwise" else x.chunk(3, dim=1)[rank]))
    torch.testing.assert_close(torch.cat(outputs, dim=1) if style == "colwise" else sum(outputs), whole(x))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(4, 5), "5 wide does not divide between 2 ranks"),
        (Int8Linear(4, 4), "Int8Linear layer cannot be split"),
    ],
)
def test_a_layer_that_cannot_be_sharded_is_refused(backend, source, message):
    with pytest.raises(StartupError, match=message):
        select_linear_method(source, backend, torch.float32).shard(source, "colwise", 0, 2)


def test_loading_a_model_leaves_quantised_layers_and_loads_a_shared_layer_once(backend):
    quantised, shared, x = Int8Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    model = nn.Sequential(quantised, shared, nn.Sequential(shared)).requires_grad_(False)
    expected = model(x)
    load_linear_layers(model, backend, torch.float32)
    assert model[0] is quantised and model[1] is model[2][0] is not shared
    torch.testing.assert_close(model(x), expected)


def test_a_dense_layer_keeps_sharing_a_tied_weight():
    embedding, head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
    head.weight = embedding.weight
    assert load_linear([head], torch_backend(), torch.float32).weight is embedding.weight
