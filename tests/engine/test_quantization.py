"""Quantised targets and drafters: their logits, their tokens, their second start, and `minedraft quality`."""

import json
import sys
from pathlib import Path

import pytest
import torch

from minedraft.cli.main import main
from minedraft.errors import StartupError
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from minedraft.runtime.backends.cpu.quant_linear import QuantizedLinearMethod
from minedraft.runtime.backends.cpu.quant_matrix import QuantizedMatrix
from minedraft.runtime.backends.linear import Linear
from minedraft.runtime.loader import load_model
from support import heads, models
from support.engines import Harness, load_worker, worker_settings
from support.oracle import Oracle
from support.servers import deployment

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")

# Random models magnify errors far more than trained ones.
ERRORS = {"int8": 0.08, "int4": 0.55}
TOKENS = torch.arange(5, 205, 5)
PROMPTS = [list(range(10, 23)), [200], list(range(90, 40, -2))]
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "gemma3_text": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma4_text": models.GEMMA4,
    "glm4_moe": models.GLM,
    "mixtral": {"num_local_experts": 4, "intermediate_size": 96},
    "gpt2": {"tie_word_embeddings": True},
    "phi3": {},
}


def slow_unless(quick, values):
    return [pytest.param(value, marks=[pytest.mark.slow] * (value != quick)) for value in values]


@torch.inference_mode()
def logits_in_passes(model, ends, beside=0):
    """The logits of TOKENS, computed in passes that stop at `ends`. Each has `beside` tokens of another sequence."""
    logits = []
    for start, end in zip([0, *ends], ends, strict=False):
        other = [SequenceSpan(0, beside, list(range(20, 40)), 1)] * bool(beside)
        tokens = torch.cat([torch.arange(beside), TOKENS[start:end]])
        spans = [*other, SequenceSpan(start, end, list(range(10)), end - start)]
        logits.append(model.run(tokens, spans).logits[len(other) :].clone())
    return torch.cat(logits)


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("kernels", slow_unless("avx2", supported_instruction_sets()))
@pytest.mark.parametrize("quantization", ERRORS)
def test_logits_are_the_same_bits_in_any_pass(tiny_folders, tiny_oracle, monkeypatch, kernels, quantization):
    monkeypatch.setenv("MINEDRAFT_KERNELS", kernels)
    model = load_worker(tiny_folders[0], dtype="bfloat16", quantization=quantization).model
    assert model.info.kernels.startswith(f"{quantization}, native {kernels}")
    prefilled = logits_in_passes(model, [40])
    assert error(prefilled, tiny_oracle.model(TOKENS[None]).logits[0]) < ERRORS[quantization]
    assert torch.equal(logits_in_passes(model, range(1, 41)), prefilled)  # decoding
    assert torch.equal(logits_in_passes(model, [2, 5, 9, 14, 20, 27, 40]), prefilled)  # verifying drafts
    assert torch.equal(logits_in_passes(model, [1, 7, 40], beside=23), prefilled)  # in a batch


@pytest.mark.parametrize("kernels", [name for name in supported_instruction_sets() if name.startswith("avx_vnni")])
@pytest.mark.parametrize("quantization", [None, *ERRORS])
def test_avx_vnni_gives_the_logits_of_avx2(tiny_folders, monkeypatch, kernels, quantization):
    logits = []
    for name in (kernels, "avx2"):
        monkeypatch.setenv("MINEDRAFT_KERNELS", name)
        model = load_worker(tiny_folders[0], dtype="bfloat16", quantization=quantization).model
        assert f"native {name} kernels" in model.info.kernels
        logits.append(logits_in_passes(model, [1, 5, 11, 40]))
    assert torch.equal(*logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_no_original_matrix_and_stays_close_to_transformers(family, tmp_path):
    reference = models.tiny_model(models.tiny_config(family, **FAMILIES[family]))
    folder, expected = models.save(reference, tmp_path), reference(TOKENS[None]).logits[0]
    model = load_worker(folder, quantization="int8", fuse=False).model
    logits = logits_in_passes(model, [40])
    assert error(logits, expected) < 0.2  # one changed choice of an expert costs about 0.1
    assert torch.equal(logits_in_passes(model, [1, 7, 40], beside=23), logits)
    kept = [name for name, each in model.forward._model.named_parameters() if each.ndim > 1 and each.numel()]
    assert not [name for name in kept if not name.endswith(("gate.weight", "wpe.weight", "per_layer.weight"))]


@pytest.mark.parametrize("quantization", slow_unless("int4", ERRORS))
def test_tokens_are_the_same_with_any_drafter_and_k(tiny_folders, quantization):
    verifier = load_worker(tiny_folders[0], dtype="bfloat16", quantization=quantization)
    requests = [
        {},
        {"temperature": 0.9, "seed": 3, "top_k": 50, "repetition_penalty": 1.2, "logit_bias": {"250": 4}},
        {"temperature": 0.9, "seed": 4, "top_p": 0.9, "structured_outputs": {"regex": "[a-z0-9 ]{30}"}},
    ]

    def answers(harness):
        submitted = [harness.submit(each, max_tokens=20, **rest) for each, rest in zip(PROMPTS, requests, strict=True)]
        harness.finish()
        return submitted

    expected = [answer.ids for answer in answers(Harness(verifier))]
    drafters = [({"dtype": "int8"}, "sequential", 1), ({"dtype": "int4"}, "parallel", 7)]
    drafters += [({"dtype": "int8", "vocab_size": size}, "ahead", 3) for size in (200, 2)]
    for changes, mode, k in drafters:
        got = answers(Harness(verifier, load_worker(tiny_folders[1], drafting=True, **changes), mode, k))
        assert [answer.ids for answer in got] == expected
        assert changes.get("vocab_size") == 2 or sum(answer.request.accepted_tokens for answer in got) > 0


@pytest.mark.slow
def test_a_head_is_quantised_but_for_the_layer_that_reads_hidden_states(tmp_path):
    case = heads.build("eagle", tmp_path)
    options = {"drafting": True, "dtype": "int4", "method": case.method, "partner": worker_settings(case.target)}
    layers = load_worker(case.head, **options).proposer.model.forward.named_modules()
    methods = {name: layer.method for name, layer in layers if isinstance(layer, Linear)}
    assert len(methods) > 4
    assert [name for name, method in methods.items() if not isinstance(method, QuantizedLinearMethod)] == ["fc"]
    with pytest.raises(StartupError, match="int8 or int4 draft model"):
        load_worker(case.head, vocab_size=100, **options)


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma3_text", True)])
def test_the_output_head_is_more_precise_where_the_final_norm_amplifies(family, tied, tmp_path):
    """Gemma's norm multiplies by 1 + weight."""
    source = models.tiny_model(models.tiny_config(family, head_dim=32, tie_word_embeddings=tied))
    source.model.norm.weight.data.fill_(family == "llama")[7] += 2
    model = load_model(worker_settings(models.save(source, tmp_path), quantization="int4"))
    weight = source.lm_head.weight.detach()
    rounded = model.forward._weights.lm_head.packed.matrix.rows(torch.arange(len(weight)))
    errors = (rounded - weight).norm(dim=0)
    assert errors[7] < 0.4 * errors.median()


def test_a_smaller_draft_vocabulary_keeps_the_logits_of_its_tokens(tiny_folders):
    whole, small = (
        logits_in_passes(load_worker(tiny_folders[1], drafting=True, dtype="int8", vocab_size=size).proposer.model, [9])
        for size in (10**6, 70)
    )
    assert torch.equal(small[:, :70], whole[:, :70]) and whole.isfinite().all() and (small[:, 70:] == -torch.inf).all()


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
def test_a_second_start_quantises_nothing_and_a_new_checkpoint_is_noticed(tmp_path, monkeypatch, fuse):
    monkeypatch.setenv("MINEDRAFT_WEIGHT_CACHE", str(tmp_path / "cache"))
    sizes = {"hidden_size": 256, "intermediate_size": 320, "num_key_value_heads": 4, "tie_word_embeddings": True}
    original = models.tiny_model(models.tiny_config(**sizes)).bfloat16()
    folder = models.save(original, tmp_path / "model")

    def start():
        model = load_worker(folder, dtype="auto", quantization="int4", fuse=fuse).model
        assert folder not in Path("/proc/self/maps").read_text()
        return logits_in_passes(model, [40])

    first = start()
    with monkeypatch.context() as patch:
        patch.delattr(QuantizedMatrix, "fill")
        assert torch.equal(start(), first)
    original.model.layers[0].mlp.up_proj.weight[100] *= -1
    models.save(original, folder)
    assert not torch.equal(start(), first)
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_two_ranks_quantise_their_shards(family, tmp_path):
    folder = models.save(models.tiny_model(models.tiny_config(family, **FAMILIES[family])), tmp_path)
    model = load_model(worker_settings(folder, quantization="int8", tensor_parallel_size=2, rank_python=sys.executable))
    try:
        logits = logits_in_passes(model, [40])
        assert 0.001 < error(logits, Oracle(folder).model(TOKENS[None]).logits[0]) < 0.2
        assert torch.equal(logits_in_passes(model, [1, 7, 40], beside=23), logits)
    finally:
        model.close()


def test_a_quantised_target_gets_an_int4_drafter_by_default():
    for flags, dtype in [("", "auto"), ("-q int8", "int4"), ("-q int4 --draft-dtype int8", "int8")]:
        chosen = deployment("--target-device", "cpu", *flags.split())
        assert (chosen.drafter.dtype, chosen.drafter.quantization) == (dtype, None)


@pytest.mark.parametrize(
    ("flags", "k"),
    [
        ("", 5),
        ("-q awq", 5),
        ("-q int8", 8),
        ("-q int4 --mode auto", 8),
        ("-q int8 --mode sequential", 5),
        ("-q int8 -k 5", 5),
        ('-q int8 --speculative-config {"num_speculative_tokens":3}', 3),
    ],
)
def test_auto_drafts_more_by_default_for_a_quantised_target(flags, k):
    assert deployment("--target-device", "cpu", *flags.split()).engine.num_speculative_tokens == k


def test_quantization_is_refused_where_it_cannot_run(tiny_folders, tmp_path, monkeypatch, capsys):
    export = ["export", str(tmp_path), "--model", tiny_folders[0]]
    drafting = [*export, "--draft-model", tiny_folders[1]]
    for command, message in [
        ([*export, "-q", "int4", "--target-device", "cuda:0"], "only on a CPU"),
        ([*drafting, "--draft-dtype", "int4", "--draft-device", "cuda:0"], "int4 is for a drafter on the CPU"),
        ([*drafting, "--draft-dtype", "float16", "--draft-vocab-size", "9"], "int8 or int4 draft model"),
    ]:
        assert main(command) == 1 and message in capsys.readouterr().err
    with pytest.raises(StartupError, match="pass --quantization int4"):
        load_worker(tiny_folders[0], dtype="int4")
    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    with pytest.raises(StartupError, match="needs the native CPU kernels"):
        load_worker(tiny_folders[0], quantization="int8")


@torch.inference_mode()
def test_quality_reports_the_divergence_of_the_second_half_of_each_window(tiny_folders, tiny_oracle, tmp_path, capsys):
    (file := tmp_path / "text").write_text(text := "A café sells <|end|> 12 kinds of tea. " * 20, encoding="utf-8")
    threads = torch.get_num_threads()
    assert main(["quality", str(file), "--model", tiny_folders[0], "-q", "int4", "--context", "300", "--json"]) == 0
    torch.set_num_threads(threads)
    result = json.loads(capsys.readouterr().out)

    windows = torch.tensor(models.byte_tokenizer().encode(text, split_special_tokens=True)[:600]).view(2, 300)
    model = load_worker(tiny_folders[0], quantization="int4", max_model_len=300).model
    quantized = [model.run(each, [SequenceSpan(0, 300, list(range(75)), 300)]).logits for each in windows]
    p, q = (each[:, 150:-1].log_softmax(-1) for each in (tiny_oracle.model(windows).logits, torch.stack(quantized)))
    assert result["tokens"] == 2 * 149
    assert result["mean_kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert result["top_token_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())
    loss = -p.gather(2, windows[:, 151:, None]).mean()
    assert result["original_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "too short"), (b"ab", "too short"), (b"caf\xe9 au lait", "not UTF-8")],
)
def test_quality_names_what_is_wrong_with_a_file(tiny_folders, tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["quality", str(tmp_path / "text"), "--model", tiny_folders[0], "-q", "int8"]) == 1
    assert message in capsys.readouterr().err
