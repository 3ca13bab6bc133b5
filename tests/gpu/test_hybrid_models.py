"""Qwen3.5 and Llama 4 on the GPU backend: in the interpreter, and on a GPU if there is one."""

import pytest
import torch

from minedraft.runtime import loader
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cuda.backend import triton_backend
from support import models, multimodal
from support.engines import load_worker
from support.interpreter import use_ordered_dot

pytestmark = pytest.mark.slow

# Few and small layers, since the interpreter is slow.
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
FAMILIES = {
    "qwen3.5 moe": {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "head_dim": 32}
    | {"linear_num_value_heads": 2},
    "llama 4": {"attention_chunk_size": 4, "floor_scale": 3, "num_local_experts": 2},
}


@pytest.mark.parametrize("name", FAMILIES)
@torch.inference_mode()
def test_logits_equal_transformers_and_keep_their_bits_when_padded_or_after_drafts(
    name, kernel_device, tmp_path, monkeypatch
):
    use_ordered_dot(monkeypatch)
    monkeypatch.setattr(loader, "time_passes", lambda *_: ())
    monkeypatch.setattr(loader, "probe", lambda *_: lambda *_: None)
    stock, tokens = multimodal.tiny_wrapper(name, **SIZES | FAMILIES[name]), torch.arange(5, 75, 10)
    site, limits = {"backend": triton_backend(), "graphs": True}, {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    folder = models.save(stock, tmp_path)
    model = load_worker(
        folder, device=kernel_device, device_context=site, block_size=16, max_model_len=16, **limits
    ).model

    def logits(inputs, start, num_drafts=0):
        span = SequenceSpan(start, start + len(inputs), [0], len(inputs), num_drafts)
        return model.run(inputs.to(kernel_device), [span]).logits.cpu().clone()

    assert model.padded.fits(4, 1) and not model.padded.fits(7, 1)
    whole = logits(tokens, 0)
    torch.testing.assert_close(whole, stock(tokens[None]).logits[0], atol=2e-3, rtol=0)
    two_wrong_drafts = logits(torch.cat([tokens[:2], tokens[:2]]), 0, num_drafts=3)
    assert torch.equal(torch.cat([two_wrong_drafts[:2], logits(tokens[2:5], 2)]), whole[:5])
