"""Each family against transformers' eager attention in float32, and the models that are refused."""

import json
import logging
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from minedraft.bench.workload import BUILT_IN_PROMPTS
from minedraft.errors import StartupError
from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.loader import load_model
from minedraft.runtime.models.generic import GenericForward
from support import models
from support.engines import Harness, load_worker, worker_settings
from support.oracle import Oracle

MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
GRANITE_SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
FUSED = {
    "llama": ("llama", {}),
    "llama 3, tied, with biases": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": YARN}),
    "mistral, with a sliding window": ("mistral", {"sliding_window": 8}),
}
# These have a fused forward only on the native CPU kernels.
NATIVE = {
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        {
            **MIXED,
            "head_dim": 32,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 12.0,
            "query_pre_attn_scalar": 20,
        },
    ),
    "gemma3": ("gemma3_text", {**MIXED, "head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 8}),
    "granite, which scales its logits": (
        "granite",
        {"logits_scaling": 2.0, "attention_multiplier": 0.1, **GRANITE_SCALES},
    ),
    "phi3, rotating part of a head": ("phi3", {"rope_parameters": PARTIAL_ROPE}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 8, "intermediate_size": 96}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
}
GENERIC = {
    "gemma4": ("gemma4_text", models.GEMMA4),
    "glm4_moe": ("glm4_moe", models.GLM),
    "ernie4_5_moe": ("ernie4_5_moe", models.ERNIE),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
FAMILIES = FUSED | NATIVE | GENERIC
PROMPTS = [list(range(10, 23)), [200], list(range(90, 40, -2))]


def saved(name, folder):
    """Saves a tiny model of the family and a noisy copy as its drafter. Returns both folders."""
    family, changes = FAMILIES[name]
    model = models.tiny_model(models.tiny_config(family, **changes))
    return models.save(model, folder / "target"), models.save(models.blurred(model), folder / "drafter")


@torch.inference_mode()
def paged_logits(worker, tokens):
    """Computes the logits of 40 tokens in chunks of 11, 1 and 28, in non-adjacent blocks."""
    blocks = list(range(30, 0, -3))
    model = worker.model if hasattr(worker, "model") else worker.proposer.model
    return torch.cat(
        [
            model.run(torch.tensor(tokens[start:end]), [SequenceSpan(start, end, blocks, end - start)]).logits
            for start, end in ((0, 11), (11, 12), (12, 40))
        ]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_tokens_equal_transformers(name, tmp_path, monkeypatch):
    target, drafter = saved(name, tmp_path)
    oracle, tokens = Oracle(target), list(range(5, 205, 5))
    expected = oracle.model(torch.tensor([tokens])).logits[0]
    assert expected.std() > 2
    verifier = load_worker(target)
    assert isinstance(verifier.model.forward, GenericForward) == (name in GENERIC)
    others = [load_worker(target, fuse=False)] if name not in GENERIC else []
    answers = Harness(verifier, load_worker(drafter, drafting=True), "parallel").generate_all(
        PROMPTS, stagger=1, max_tokens=32, ignore_eos=True
    )
    assert [answer.ids for answer in answers] == [oracle.greedy(prompt, 32) for prompt in PROMPTS]
    assert sum(answer.request.accepted_tokens for answer in answers) > 0

    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    for worker in (verifier, *others, load_worker(target)):
        torch.testing.assert_close(paged_logits(worker, tokens), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", supported_instruction_sets())
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.05), ("int8", 0.08)])
def test_the_fused_and_generic_forwards_agree_in_every_dtype(
    tiny_folders, tiny_oracle, monkeypatch, kernels, dtype, error
):
    monkeypatch.setenv("MINEDRAFT_KERNELS", kernels)
    tokens = list(range(5, 205, 5))
    expected = tiny_oracle.model(torch.tensor([tokens])).logits[0]
    for fuse in (True, False):
        got = paged_logits(load_worker(tiny_folders[0], drafting=True, dtype=dtype, fuse=fuse), tokens)
        assert (got - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(
    "name",
    ["llama 3, tied, with biases", "opt", "gemma2", "gemma3", "phi3", "granite, which scales its logits", *GENERIC],
)
@torch.inference_mode()
def test_the_output_head_runs_only_on_the_requested_rows_and_can_run_separately(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    family, changes = FAMILIES.get(name, ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}))
    reference = models.tiny_model(models.tiny_config(family, **changes))
    spec = HiddenStateSpec(aux_layers=(0, 1), final="all")
    runner = load_model(worker_settings(models.save(reference, tmp_path)), hidden_state_spec=spec)
    forward, tokens, head_rows = runner.forward, torch.arange(5, 55, 5), []
    expected = reference(tokens[None]).logits[0]
    head = forward.lm_head if name in FUSED else forward._model.lm_head
    head.register_forward_hook(lambda _module, _inputs, output: head_rows.append(output.shape[-2]))
    context = runner.forward_context(
        AttentionMetadata.of([SequenceSpan(0, 10, [2, 0, 1], 3)], None, len(runner.info.groups))
    )

    final, hidden_states = forward.forward_body(tokens, context)
    assert len(final) == 10 and not head_rows
    logits = forward.compute_logits(final[-3:])
    torch.testing.assert_close(logits, expected[-3:], atol=2e-4, rtol=0)
    assert forward.compute_logits(final[:0]).shape == (0, models.VOCAB_SIZE)
    whole = forward(tokens, context, None)
    assert torch.equal(whole.logits, logits) and torch.equal(whole.hidden_states, hidden_states)
    assert head_rows == [3, 0, 3]


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda logits: logits * 2, "logits differ"), (lambda logits: logits.no_such_field, "cannot be run separately")],
)
def test_a_model_whose_output_head_cannot_run_separately_gets_no_graphs(
    tiny_folders, monkeypatch, caplog, change, reason
):
    def load():
        return load_worker(tiny_folders[0], fuse=False, device_context={"graphs": True}, max_num_batched_tokens=4)

    assert load().describe().graphs
    compute_logits = GenericForward.compute_logits
    monkeypatch.setattr(GenericForward, "compute_logits", lambda self, hidden: change(compute_logits(self, hidden)))
    with caplog.at_level(logging.WARNING, "minedraft"):
        assert not load().describe().graphs
    assert "running without CUDA graphs" in caplog.text and reason in caplog.text


def test_choosing_plain_torch_gives_no_warning(tiny_folders, monkeypatch, caplog):
    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    with caplog.at_level(logging.WARNING, "minedraft"):
        assert "plain torch" in load_worker(tiny_folders[0]).describe().kernels
    assert "plain torch" not in caplog.text


@pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")
@pytest.mark.parametrize(("compiler", "reason"), [("no-such-cc", "no C compiler was found"), ("false", "false failed")])
def test_without_a_working_compiler_it_runs_on_torch_and_warns_with_the_remedy(
    tiny_folders, tiny_oracle, tmp_path, monkeypatch, caplog, compiler, reason
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.WARNING, "minedraft"):
        pair = load_worker(tiny_folders[0]), load_worker(tiny_folders[1], drafting=True, dtype="int8")
    assert reason in caplog.text and "Install a recent gcc or clang" in caplog.text
    assert f"plain torch, which is slower ({reason}" in pair[0].describe().kernels
    parameters = {"temperature": 0.9, "seed": 5}
    tiny_oracle.check(PROMPTS[0], Harness(*pair).generate(PROMPTS[0], **parameters).ids, **parameters)


def test_a_vicuna_style_checkpoint_is_served(tmp_path):
    """float16 weights in PyTorch's format, and a SentencePiece model in place of tokenizer.json."""
    sentences = iter(Path(BUILT_IN_PROMPTS).read_text().splitlines())
    options = {"vocab_size": 400, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=str(tmp_path / "tokenizer"), **options
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    model = models.tiny_model(models.tiny_config(vocab_size=400)).half()
    model.config.dtype = torch.float16
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    oracle, harness = Oracle(str(tmp_path)), Harness(load_worker(str(tmp_path), dtype="auto"))
    prompt = harness.input_processor.encode("Explain the water", add_special_tokens=True)
    assert prompt == oracle.encode("Explain the water") and prompt[0] == 1
    answer = harness.generate(prompt, logit_bias=dict.fromkeys(range(259), -100))  # no stray bytes
    oracle.check(prompt, answer.ids, margin=0.05, logit_bias=dict.fromkeys(range(259), -100))
    assert "Explain the water" + answer.text == oracle.decode(prompt + answer.ids)
    assert harness.engine.verifier_info.kernels.startswith("float16")


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_gemma_with_a_vision_tower_serves_text(tmp_path, family):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "patch_size": 8,
    }
    text = models.tiny_config(FAMILIES[family][0], **FAMILIES[family][1]).to_dict()
    if family == "gemma3":
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision | {"image_size": 16}, mm_tokens_per_image=4
        )
    else:
        vision |= {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}
        config = transformers.Gemma4Config(
            text_config=text | {"use_bidirectional_attention": "vision"}, vision_config=vision
        )
    folder = models.save(models.tiny_model(config), tmp_path)
    answer = Harness(load_worker(folder)).generate(PROMPTS[0], ignore_eos=True)
    Oracle(folder).check(PROMPTS[0], answer.ids)


def test_an_fp8_checkpoint_is_served_as_transformers_loads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")  # which keeps the first release's way
    quantisation = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    folder = models.save(models.tiny_model(models.tiny_config(intermediate_size=96)), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 1 / 64)
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantisation}))
    verifier = load_worker(folder)
    assert isinstance(verifier.model.forward, GenericForward)
    Oracle(folder).check(PROMPTS[0], Harness(verifier).generate(PROMPTS[0], ignore_eos=True).ids)


def test_distilgpt2_drafts_for_gpt2():
    oracle = Oracle("openai-community/gpt2")
    prompts = [oracle.encode(text) for text in ("The history of the city begins", "Alan Turing was")]
    pair = load_worker("openai-community/gpt2"), load_worker("distilbert/distilgpt2", drafting=True, dtype="auto")
    answers = Harness(*pair, "parallel", k=3).generate_all(prompts, max_tokens=20)
    assert [answer.ids for answer in answers] == [oracle.greedy(prompt, 20) for prompt in prompts]
    assert [answer.text for answer in answers] == [oracle.decode(answer.ids) for answer in answers]
    assert all(answer.acceptance > 0.2 for answer in answers)


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "factor": 32.0,
}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mamba", {}, "recurrent layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent layers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        (
            "phi3",
            {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
            "dynamic RoPE changes past 64 tokens",
        ),
        ("llama", {"sliding_window": 8}, "a sliding window that its family lacks"),
        ("xglm", {"ffn_dim": 32}, "attention interface|packed batch"),
    ],
)
def test_a_model_that_cannot_be_served_exactly_is_refused_with_the_reason(tmp_path, family, changes, reason):
    folder = models.save(models.tiny_model(models.tiny_config(family, **changes)), tmp_path)
    with pytest.raises(StartupError, match=f"Cannot serve .* exactly: .*({reason})"):
        load_worker(folder)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layers of type 'chunked_attention'"),
        ({"model_type": "homemade"}, "cannot read its config"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
    ],
)
def test_an_unsupported_or_inconsistent_config_is_refused(tmp_path, changes, reason):
    config = Path(models.save(models.tiny_model(models.tiny_config()), tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=reason):
        load_worker(str(tmp_path))
