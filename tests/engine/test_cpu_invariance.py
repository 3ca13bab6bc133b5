"""On every instruction set, a token's 16-bit logits are the same bits however its pass is made up."""

import pytest
import torch

from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.cpu.backend import cpu_backend
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.llama import NativeLlama
from minedraft.runtime.loader import load_model
from minedraft.runtime.models.generic import GenericForward
from support import models
from support.engines import load_worker, worker_settings

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")]

WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"head_dim": 64},
    "smollm3": {"no_rope_layers": [0, 1]},
    "gemma2": {**WINDOWS, "head_dim": 64, "attn_logit_softcapping": 20.0, "query_pre_attn_scalar": 200},
    "gemma3_text": {**WINDOWS, "head_dim": 32},
}
TOKENS = torch.arange(75) * 37 % 250 + 4
BLOCKS, OTHER_BLOCKS = [9, 2, 7, 4, 0], [1, 8, 3]


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, tmp_path_factory):
    """A tiny model's folder, and transformers' output for TOKENS."""
    model = models.tiny_model(models.tiny_config(request.param, **FAMILIES[request.param]))
    return models.save(model, tmp_path_factory.mktemp("model")), model(TOKENS[None], output_hidden_states=True)


def load(folder, kernels, dtype, threads, **changes):
    context = {"backend": cpu_backend(kernels, threads)}
    model = load_worker(folder, dtype=dtype, block_size=16, device_context=context, **changes).model
    assert isinstance(model.forward, NativeLlama)
    return model


def logits_in_passes(model, size):
    spans = (SequenceSpan(start, min(start + size, 75), BLOCKS, min(size, 75 - start)) for start in range(0, 75, size))
    return torch.cat([model.run(TOKENS[span.start : span.end], [span]).logits for span in spans])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", supported_instruction_sets())
@torch.inference_mode()
def test_logits_are_the_same_bits_in_any_pass(checkpoint, kernels, dtype):
    folder, reference = checkpoint
    model = load(folder, kernels, dtype, threads=1)
    prefill, expected = logits_in_passes(model, 75), reference.logits[0]
    assert (prefill - expected).norm() < (0.08 if dtype == "bfloat16" else 0.01) * expected.norm()
    assert torch.equal(logits_in_passes(model, 1), prefill), "decoding"
    assert torch.equal(logits_in_passes(model, 4), prefill), "k + 1 tokens"
    spans = [SequenceSpan(0, 40, OTHER_BLOCKS, 1), SequenceSpan(0, 75, BLOCKS, 3)]
    assert torch.equal(model.run(torch.cat([TOKENS[35:], TOKENS]), spans).logits[1:], prefill[-3:]), "in a batch"


def assert_siblings_have_the_bits_of_drafts(model):
    """The second sequence's drafts cross the end of a chunk of attention. The first sequence has one sibling."""
    others, siblings = TOKENS[35:], [(1, 62, 9), (1, 62, 10), (1, 63, 11), (1, 64, 12), (1, 65, 13), (0, 37, 14)]
    spans = [SequenceSpan(36, 40, OTHER_BLOCKS, 4), SequenceSpan(61, 67, BLOCKS, 6)]

    def last_logits(tokens):
        return model.run(tokens, [SequenceSpan(0, len(tokens), list(range(10, 15)), 1)]).logits[0].clone()

    model.run(torch.cat([others[:36], TOKENS[:61]]), [span._replace(start=0, end=span.start) for span in spans])
    tokens = torch.cat([others[36:], TOKENS[61:67]])
    expected = [*model.run(tokens, spans).logits.clone()]
    expected += [last_logits(torch.tensor([*(others, TOKENS)[row][:at], token])) for row, at, token in siblings]
    after_sibling = last_logits(torch.tensor([*TOKENS[:63], 11, 15]))

    rows, positions, ids = map(list, zip(*siblings, strict=True))
    metadata = AttentionMetadata.of(spans, num_groups=len(model.info.groups)).with_siblings(positions, rows)
    assert torch.equal(model.execute(torch.cat([tokens, torch.tensor(ids)]), metadata).logits, torch.stack(expected))
    model.forward.store_sibling(metadata, len(tokens) + 2)
    assert torch.equal(model.run(torch.tensor([15]), [SequenceSpan(64, 65, BLOCKS, 1)]).logits[0], after_sibling)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32", "int8", "int4"])
@pytest.mark.parametrize("kernels", supported_instruction_sets())
@torch.inference_mode()
def test_a_siblings_logits_and_kv_are_the_bits_that_it_has_as_a_draft(checkpoint, kernels, precision):
    dtype, quantization = ("bfloat16", precision) if precision.startswith("int") else (precision, None)
    assert_siblings_have_the_bits_of_drafts(load(checkpoint[0], kernels, dtype, 1, quantization=quantization))


@pytest.mark.parametrize("kernels", [supported_instruction_sets()[:1], ["amx_emulated"]], ids=["native", "amx"])
@torch.inference_mode()
def test_logits_are_the_same_bits_with_128_threads(checkpoint, kernels):
    alone, many = (load(checkpoint[0], *kernels, "bfloat16", threads) for threads in (1, 128))
    expected = logits_in_passes(alone, 75)
    assert torch.equal(logits_in_passes(many, 75), expected) and torch.equal(logits_in_passes(many, 18), expected)
    assert_siblings_have_the_bits_of_drafts(many)


@torch.inference_mode()
def test_a_draft_head_gets_the_hidden_states_of_transformers(checkpoint):
    folder, reference = checkpoint
    spec = HiddenStateSpec(aux_layers=(0, 1), final="all")
    model = load_model(worker_settings(folder, block_size=16), hidden_state_spec=spec)
    logits, hidden_states = model.run(TOKENS, [SequenceSpan(0, 75, BLOCKS, 2)])
    torch.testing.assert_close(hidden_states, torch.cat(reference.hidden_states, dim=2)[0], atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(logits, reference.logits[0, -2:], atol=2e-4, rtol=0)


def test_naming_kernels_of_the_first_release_keeps_its_forward_for_the_target(tmp_path, monkeypatch):
    folder = models.save(models.tiny_model(models.tiny_config("smollm3")), tmp_path)
    monkeypatch.setenv("MINEDRAFT_KERNELS", "avx2")
    assert isinstance(load_worker(folder).model.forward, GenericForward)
    assert isinstance(load_worker(folder, quantization="int8").model.forward, NativeLlama)


def test_with_the_first_releases_kernels_an_moe_drafter_is_fused_and_an_moe_target_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("MINEDRAFT_KERNELS", "avx2")
    folder = models.save(models.tiny_model(models.tiny_config("mixtral", num_local_experts=4)), tmp_path)
    assert isinstance(load_worker(folder, drafting=True).proposer.model.forward, NativeLlama)
    assert isinstance(load_worker(folder).model.forward, GenericForward)
