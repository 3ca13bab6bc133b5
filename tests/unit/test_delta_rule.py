"""The gated delta net's recurrence in torch and in the native kernel, on every instruction set of this CPU."""

import pytest
import torch

from minedraft.checkpoints.recurrent import RecurrentSpec
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.delta_rule import CpuDeltaRule
from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.delta_rule import TorchDeltaRule
from support import delta_rule
from support.delta_rule import ODD_SIZES, Case

# The published widths; widths that are no multiple of a vector; a last strip of columns that is narrower.
SPECS = [RecurrentSpec(2, 2, 128, 128, 4), ODD_SIZES, RecurrentSpec(1, 2, 16, 72, 2)]


@pytest.fixture(scope="module", params=[name for name in supported_instruction_sets() if "emulated" not in name])
def rule(request):
    return CpuDeltaRule(Library(request.param, threads=2))


@pytest.mark.parametrize("spec", SPECS)
def test_the_outputs_equal_transformers(rule, spec):
    case = Case(rule, spec, length=70)
    torch.testing.assert_close(case.whole(), case.expected(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_bits_do_not_depend_on_chunks_drafts_or_saved_states(rule, dtype):
    for seed, spec in enumerate(SPECS):
        delta_rule.check_chunks_and_drafts(Case(rule, spec, dtype, length=60), seed)
        delta_rule.check_saved_states(Case(rule, spec, dtype))
        delta_rule.check_a_drafters_rounds(Case(rule, spec, dtype, drafting=True))


def test_the_torch_version_equals_transformers_however_the_tokens_are_cut(monkeypatch):
    case = Case(TorchDeltaRule(), length=70)
    torch.testing.assert_close(case.whole(), case.expected(), atol=2e-4, rtol=1e-4)
    # torch rounds the end of a tensor differently from its middle, so its bits may differ.
    monkeypatch.setattr(torch, "equal", lambda got, wanted: torch.allclose(got, wanted, atol=1e-4))
    delta_rule.check_chunks_and_drafts(Case(TorchDeltaRule()))
    delta_rule.check_saved_states(Case(TorchDeltaRule()))
    delta_rule.check_a_drafters_rounds(Case(TorchDeltaRule(), drafting=True))
