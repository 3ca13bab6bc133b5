"""The text model inside each multimodal checkpoint, against transformers' whole model."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from minedraft.checkpoints.architecture import read_architecture
from minedraft.errors import StartupError
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cpu.llama import NativeLlama
from support import models, multimodal
from support.engines import Described, Harness, load_worker

pytestmark = pytest.mark.slow

PROMPTS = [list(range(10, 23)), [200], list(range(90, 40, -2))]
# Where the published checkpoints have the embedding table.
EMBEDDINGS = {"qwen": "model.language_model.embed_tokens.weight", "other": "language_model.model.embed_tokens.weight"}


@torch.inference_mode()
def paged_logits(worker, tokens):
    spans = [SequenceSpan(start, end, list(range(10)), end - start) for start, end in ((0, 11), (11, 12), (12, 40))]
    return torch.cat([worker.model.run(tokens[span.start : span.end], [span]).logits for span in spans])


@pytest.mark.parametrize("name", multimodal.FAMILIES)
def test_logits_and_tokens_equal_transformers(name, tmp_path, monkeypatch):
    model, tokens = multimodal.tiny_wrapper(name, tied=name == "ministral 3"), torch.arange(5, 205, 5)
    target, drafter = (
        multimodal.save_published(model, tmp_path / "target"),
        models.save(models.blurred(model, 0.004), tmp_path / "d"),
    )
    assert EMBEDDINGS.get(name[:4], EMBEDDINGS["other"]) in load_file(f"{target}/model.safetensors")
    oracle, verifier = multimodal.wrapper_oracle(target), load_worker(target)
    assert isinstance(verifier.model.forward, NativeLlama) == (name != "llama 4")

    harness = Harness(Described(verifier, num_blocks=18), load_worker(drafter, drafting=True), "parallel")
    answers = harness.generate_all([*PROMPTS, PROMPTS[2]], stagger=1, max_tokens=24, ignore_eos=True)
    for prompt, answer in zip([*PROMPTS, PROMPTS[2]], answers, strict=True):
        oracle.check(prompt, answer.ids, margin=1e-3)
    assert (
        0 < sum(each.request.accepted_tokens for each in answers) < sum(each.request.draft_tokens for each in answers)
    )
    assert harness.scheduler.stats.preemptions and harness.scheduler.stats.cache_hits

    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    expected = model(tokens[None]).logits[0]
    for worker in (verifier, load_worker(target)):
        torch.testing.assert_close(paged_logits(worker, tokens), expected, atol=5e-4, rtol=0)


def test_a_stored_output_head_is_used_although_the_wrapper_ties_it_by_default(tmp_path):
    """Mistral Small 3.1's config.json has no tie_word_embeddings."""
    model, tokens = multimodal.tiny_wrapper("mistral small 3"), torch.arange(5, 205, 5)
    config = tmp_path / "config.json"
    models.save(model, tmp_path)
    config.write_text(
        json.dumps({key: each for key, each in json.loads(config.read_text()).items() if "tie" not in key})
    )
    logits = paged_logits(load_worker(str(tmp_path)), tokens)
    torch.testing.assert_close(logits, model(tokens[None]).logits[0], atol=5e-4, rtol=0)

    tensors, extra = load_file(tmp_path / "model.safetensors"), "language_model.model.layers.0.mlp.up_proj.scale"
    save_file(tensors | {extra: torch.ones(1)}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match=f"{extra} in model.safetensors would go unused"):
        load_worker(str(tmp_path))


def test_overrides_reach_the_text_config(tmp_path):
    multimodal.tiny_wrapper("qwen3.5").config.save_pretrained(tmp_path)
    architecture = read_architecture("hybrid", tmp_path, {"text_config": {"max_position_embeddings": 77}})
    assert (architecture.context, architecture.hidden_size) == (77, 64)
