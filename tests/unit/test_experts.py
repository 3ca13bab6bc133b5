"""The native kernels for experts, attention sinks and latent attention, against plain torch."""

import pytest
import torch

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.runtime.backends.cpu.backend import cpu_backend
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.quant_linear import QuantizedLinearMethod, Quantizer
from minedraft.runtime.backends.experts import Activation
from minedraft.runtime.backends.reference import torch_backend
from support.attention import Case
from support.experts import CLAMPED, ROUTINGS, RandomExperts, check_grouped_product, check_routing

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")


@pytest.fixture(scope="module", params=supported_instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module")
def backend(instruction_set):
    return cpu_backend(instruction_set, threads=3)


def error(got, expected):
    return (got.float() - expected).norm() / expected.norm()


def quantizing(backend, bits):
    def prepare(layer):
        if bits:
            layer.quant_method = QuantizedLinearMethod(Quantizer(backend.cpu_library, None), "expert", bits)

    return prepare


@pytest.mark.parametrize(("count", "routing"), ROUTINGS)
def test_routing_equals_torch(backend, count, routing):
    check_routing(backend, count, routing)


@pytest.mark.parametrize("activation", [Activation(), Activation(1.6, cubic=0.07), CLAMPED])
def test_experts_equal_their_definition(backend, activation):
    case = RandomExperts(9, 3, hidden=37, inner=21, tokens=30, activation=activation)
    for each in (backend, torch_backend()):
        torch.testing.assert_close(case.load(each)(), case.expected(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("bits", "most"), [(None, 0.006), (8, 0.03), (4, 0.25)])
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_threads(backend, instruction_set, bits, most):
    case = RandomExperts(12, 4, hidden=130, inner=70, tokens=40, dtype=torch.bfloat16)
    case.x = case.x.float()  # so that no rounding of the result hides another order
    one_thread = cpu_backend(instruction_set, threads=1)
    run = case.load(backend, quantizing(backend, bits))
    whole = run()
    assert error(whole, case.expected()) < most
    assert torch.equal(case.load(one_thread, quantizing(one_thread, bits))(), whole)
    for rows in (slice(0), slice(1), slice(39, 40), slice(3, 8), slice(10, 30)):
        assert torch.equal(run(rows), whole[rows])


def test_a_product_for_each_head_equals_torch(backend):
    check_grouped_product(backend, torch.float32, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(3))
def test_attention_with_sinks_equals_torch(backend, instruction_set, dtype, seed):
    rounds = dtype == torch.bfloat16 and instruction_set.startswith("amx")
    Case.random(seed).with_sinks().compare(backend, dtype, 2e-2 if rounds else 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("latent", "rope", "heads", "block_size"), [(5, 2, 3, 3), (96, 32, 2, 16), (40, 6, 20, 4)])
def test_latent_attention_equals_torch(backend, instruction_set, dtype, latent, rope, heads, block_size):
    case = Case.of([140, 9, 66], [1, 5, 30], KVCacheSpec(1, latent + rope, latent_dim=latent), heads, block_size)
    case.compare(backend, dtype, 2e-2 if dtype == torch.bfloat16 and instruction_set.startswith("amx") else 2e-5)


def test_a_latent_that_is_not_finite_reaches_only_the_tokens_that_see_it(backend):
    case = Case.of([5], [5], KVCacheSpec(1, 24, latent_dim=16), group=2)
    case.qkv[0][3, 2, 7] = torch.inf
    for each in (backend, torch_backend()):
        output = case.run(each, case.cache(each, torch.float32), [(0, 5)])
        assert output[:3].isfinite().all() and not output[3:].isfinite().all(2).any()
