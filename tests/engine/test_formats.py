"""Quantised checkpoints as whole models, against transformers on the same weights dequantised."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minedraft.checkpoints.hub import fetch
from minedraft.checkpoints.vocabulary import load_tokenizer
from minedraft.checkpoints.workers import read_model
from minedraft.cli.main import main
from minedraft.errors import StartupError
from minedraft.runtime import loader
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.weight_only import WeightOnlyLinearMethod
from minedraft.runtime.models.generic import GenericForward
from minedraft.workers.verifier import VerifierWorker
from support import formats, gguf_files, heads, models, sparse
from support.engines import Harness, load_with_head, load_worker, worker_settings
from support.multimodal import HYBRID
from support.oracle import Oracle

pytestmark = pytest.mark.slow

PROMPT = list(range(10, 40))
SIZES = {"hidden_size": 256, "intermediate_size": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "num_hidden_layers": 1}
HYBRID_MOE = HYBRID | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
HYBRID_MOE |= {"shared_expert_intermediate_size": 64, "linear_value_head_dim": 16}
DEEPSEEK = sparse.DEEPSEEK | {"n_routed_experts": 6, "q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32}
DEEPSEEK |= {"moe_intermediate_size": 128}


@pytest.fixture(autouse=True)
def quick_loads(monkeypatch):
    monkeypatch.setattr(loader, "time_passes", lambda *_: ())


@pytest.fixture(autouse=True)
def packed(monkeypatch):
    """The quantised matrices that the test's models hold."""
    matrices, load = set(), WeightOnlyLinearMethod.load

    def recording(method, sources):
        layer = load(method, sources)
        matrices.update(layer.matrices)
        return layer

    monkeypatch.setattr(WeightOnlyLinearMethod, "load", recording)
    return matrices


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.save(wide_model("llama", attention_bias=True), tmp_path_factory.mktemp("llama"))


def wide_model(family, **changes):
    """A model that is wide enough for every format's groups. Smaller weights keep its attention from saturating."""
    model = models.tiny_model(models.tiny_config(family, **SIZES | changes))
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and ".layers." in name:
            parameter *= 0.4
    return model


@torch.inference_mode()
def logits_of(worker, start=0, end=30):
    span = SequenceSpan(start, end, list(range(8)), end - start)
    return worker.model.run(torch.tensor(PROMPT[start:end]), [span]).logits.clone()


def assert_matches(worker, reference, share=0.002):
    """No logit may differ from the reference's by more than `share` of their standard deviation."""
    expected = reference(torch.tensor([PROMPT])).logits[0]
    assert (logits_of(worker) - expected).abs().max() <= share * expected.std()


def assert_stays_quantised(packed, folder):
    """The kernels' matrices take about as many bytes as the quantised layers do in the file."""
    tensors = load_file(Path(folder, "model.safetensors"))
    layers = {key.rpartition(".")[0] for key in tensors if "scale" in key}
    stored = sum(each.nbytes for key, each in tensors.items() if key.rpartition(".")[0] in layers and "bias" not in key)
    assert sum(each.nbytes for each in packed) == pytest.approx(stored, rel=0.15)


@pytest.mark.parametrize("kind", formats.FORMATS)
def test_a_format_stays_quantised_on_the_fused_forward_with_the_same_bits_in_any_pass(llama, kind, tmp_path, packed):
    folder, reference = formats.quantise_folder(llama, tmp_path, kind)
    worker = load_worker(folder)
    assert not isinstance(worker.model.forward, GenericForward)
    # FP8's inputs may be rounded to bfloat16.
    assert_matches(worker, Oracle(reference).model, 0.02 if "fp8" in kind else 0.002)
    assert torch.equal(logits_of(worker)[27:], torch.cat([logits_of(worker, 27, 28), logits_of(worker, 28, 30)]))
    assert_stays_quantised(packed, folder)


@pytest.mark.parametrize(
    ("family", "kind", "sizes"),
    [
        ("qwen3_moe", "awq", EXPERTS),
        ("mixtral", "gptq-act-order", {"num_local_experts": 4, "num_hidden_layers": 1}),
        ("deepseek_v3", "fp8-block", DEEPSEEK),
        ("deepseek_v3", "ct-w4a16", DEEPSEEK),
        ("qwen3_5_text", "fp8-block", HYBRID),
        ("llama4_text", "ct-fp8-channel", {"num_local_experts": 2, "intermediate_size_mlp": 128, "head_dim": 32}),
        ("gemma2", "ct-int8", {"head_dim": 32, "tie_word_embeddings": True}),
        ("phi3", "gptq", {}),
    ],
)
def test_other_families_stay_quantised(family, kind, sizes, tmp_path, packed, monkeypatch):
    source = models.save(wide_model(family, **sizes), tmp_path / "source")
    folder, reference = formats.quantise_folder(source, tmp_path, kind)
    worker, oracle = load_worker(folder), Oracle(reference).model
    if "fp8" in kind and any(f"native {name} kernels" in worker.model.info.kernels for name in ("avx512", "amx")):
        # These sets round FP8's inputs to bfloat16, which random models magnify. They must do as well as transformers
        # in bfloat16, and the close comparison then takes a set that keeps float32.
        prompt = torch.tensor([PROMPT])
        expected, rounded = oracle(prompt).logits[0], Oracle(reference).model.bfloat16()(prompt).logits[0]
        assert (logits_of(worker) - expected).norm() < (rounded - expected).norm()
        packed.clear()
        monkeypatch.setenv("MINEDRAFT_KERNELS", "avx512_vnni")
        worker = load_worker(folder)
    assert_matches(worker, oracle, 0.02)
    assert_stays_quantised(packed, folder)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, packed):
    source = models.save(wide_model("gpt_oss", **sparse.GPT_OSS), tmp_path / "source")
    folder, reference = formats.quantise_gpt_oss(source, tmp_path)
    oracle = Oracle(reference)
    assert_matches(load_worker(folder), oracle.model)
    weights = sum(each.numel() for name, each in oracle.model.named_parameters() if name.endswith("_proj"))
    assert sum(each.nbytes for each in packed) == pytest.approx(weights * 4.25 / 8, rel=0.15)


def test_a_merged_layer_of_which_only_a_part_is_quantised_keeps_its_values(llama, tmp_path):
    chosen = lambda layer: layer.endswith(("k_proj", "gate_proj", "lm_head", "embed_tokens"))  # noqa: E731
    folder, reference = formats.quantise_folder(llama, tmp_path, "ct-int8", chosen)
    assert_matches(load_worker(folder), Oracle(reference).model)


def test_modelopt_may_declare_itself_only_in_its_own_file(llama, tmp_path):
    folder, reference = formats.quantise_folder(llama, tmp_path, "modelopt-fp8")
    Path(folder, "config.json").write_text(Path(reference, "config.json").read_text())
    Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_matches(load_worker(folder), Oracle(reference).model, 0.02)


def test_naming_the_first_releases_kernels_leaves_only_its_formats_to_transformers(
    llama, tmp_path, monkeypatch, packed
):
    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    for kind in ("fp8-block", "modelopt-nvfp4"):
        folder, reference = formats.quantise_folder(llama, tmp_path / kind, kind)
        worker = load_worker(folder)
        assert_matches(worker, Oracle(reference).model)
        assert isinstance(worker.model.forward, GenericForward) == (kind == "fp8-block") == (not packed)


@pytest.mark.parametrize(
    ("family", "kind", "sizes"),
    [("qwen3", "gptq-act-order", {"head_dim": 64}), ("qwen3_5_moe_text", "fp8-block", HYBRID_MOE)],
)
def test_two_ranks_each_hold_half_of_the_quantised_weights(family, kind, sizes, tmp_path, monkeypatch):
    monkeypatch.undo()  # the other rank times its passes
    source = models.save(wide_model(family, **sizes), tmp_path / "source")
    folder, reference = formats.quantise_folder(source, tmp_path, kind)
    worker = VerifierWorker(
        loader.load_model(worker_settings(folder, tensor_parallel_size=2, rank_python=sys.executable))
    )
    try:
        Oracle(reference).check(PROMPT, Harness(worker).generate(PROMPT, ignore_eos=True).ids, margin=0.05)
        size = Path(folder, "model.safetensors").stat().st_size - models.VOCAB_SIZE * 256 * 4  # less the embeddings
        assert worker.describe().sharded_bytes == pytest.approx((size / 2, size / 2), rel=0.05)
    finally:
        worker.close()


def test_a_quantised_checkpoint_drafts_and_is_drafted_for(llama, tmp_path):
    target, drafter = (formats.quantise_folder(llama, tmp_path / kind, kind)[0] for kind in ("ct-int8", "awq"))
    verifier, sampling = load_worker(target), {"temperature": 1.0, "seed": 3, "max_tokens": 32, "ignore_eos": True}
    answer = Harness(verifier, load_worker(drafter, drafting=True, dtype="auto")).generate(PROMPT, **sampling)
    assert answer.ids == Harness(verifier).generate(PROMPT, **sampling).ids and 0 < answer.acceptance < 1


def test_deepseeks_mtp_layer_stays_in_fp8_and_drafts_as_its_dequantised_weights_do(tmp_path, packed):
    (tmp_path / "source").mkdir()
    source = heads.build("deepseek_v3", tmp_path / "source").target
    chosen = lambda layer: formats.is_projection(layer) and not layer.endswith("eh_proj")  # noqa: E731
    answers = [
        Harness(*load_with_head(each, each, "mtp"), k=2).generate(
            PROMPT[:12], temperature=heads.TEMPERATURE, seed=1, max_tokens=40, ignore_eos=True
        )
        for each in formats.quantise_folder(source, tmp_path, "fp8-block", chosen)
    ]
    assert answers[0].ids == answers[1].ids and 0 < answers[0].acceptance == answers[1].acceptance < 1
    assert len(packed) > 2 * 2 * sparse.DEEPSEEK["n_routed_experts"]  # the target's MoE layer, and the head's


@pytest.mark.parametrize("kind", ["fp8-block", "awq", "modelopt-nvfp4"])
def test_check_predicts_the_memory(llama, kind, tmp_path, capsys, packed):
    folder, _ = formats.quantise_folder(llama, tmp_path, kind)
    assert main(["check", folder, "--target-device", "cpu", "--json"]) == 0
    predicted = json.loads(capsys.readouterr().out)["target"]
    load_worker(folder)
    resident = sum(each.nbytes for each in packed) + 2 * models.VOCAB_SIZE * 256 * 4  # with the table and the head
    assert predicted["path"] == "fused forward" and predicted["weight_bytes"] == pytest.approx(resident, rel=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.1.mlp.up_proj.scales": None}, "layers.1.mlp.up_proj is not valid AWQ, 4 bits: it lacks"),
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.layers.0.input_layernorm.scales": torch.ones(1)}, "input_layernorm.scales would go unused"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_the_name_of_its_layer(llama, change, message, tmp_path):
    folder, _ = formats.quantise_folder(llama, tmp_path, "awq")
    tensors = load_file(Path(folder, "model.safetensors")) | change
    damaged = formats.copy_with(folder, tmp_path / "damaged", {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(StartupError, match=message):
        load_worker(damaged)


@pytest.fixture
def gguf_cache(monkeypatch, tmp_path):
    gguf_files.use_cache(monkeypatch, tmp_path)


@pytest.mark.usefixtures("gguf_cache")
@pytest.mark.parametrize(
    ("family", "file_type", "sizes"),
    [
        ("llama", "Q4_K_M", {}),
        ("llama", "Q4_0", {"tie_word_embeddings": True}),
        ("qwen2", "Q8_0", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e5}}),
        ("qwen3", "Q4_K_M", {"head_dim": 64}),
        ("qwen3_moe", "Q4_0", EXPERTS | {"norm_topk_prob": True}),
        ("mixtral", "Q8_0", {"num_local_experts": 4, "num_hidden_layers": 1}),
        ("gemma3_text", "Q8_0", {"head_dim": 64, "query_pre_attn_scalar": 64, "tie_word_embeddings": True}),
    ],
)
def test_a_gguf_file_stays_quantised_and_brings_its_tokenizer(family, file_type, sizes, tmp_path, packed):
    model = wide_model(family, vocab_size=320, **sizes)
    path = gguf_files.write_gguf(model, tmp_path / "tiny.gguf", file_type, add_bos=family == "llama")
    worker = load_worker(path)
    assert_matches(worker, model)
    assert sum(each.nbytes for each in packed) == pytest.approx(Path(path).stat().st_size, rel=0.15)
    tokenizer = load_tokenizer(path, fetch(path))
    assert tokenizer.encode("ab<|end|>") == [1] * (family == "llama") + [models.VOCAB_SIZE, 2]


@pytest.mark.usefixtures("gguf_cache")
def test_a_gguf_file_that_cannot_be_served_is_refused_with_the_reason(tmp_path):
    def refusal(path):
        with pytest.raises(StartupError) as error:
            read_model(worker_settings(str(path)))
        return str(error.value)

    model = wide_model("llama", num_hidden_layers=1)
    extra = gguf_files.write_gguf(model, tmp_path / "a.gguf", "Q8_0", {"blk.0.attn_sinks.weight": torch.ones(4)})
    assert "blk.0.attn_sinks.weight would go unused" in refusal(extra)
    assert "is a folder of GGUF files" in refusal(tmp_path)
    assert "is TQ2_0, and only Q4_0" in refusal(gguf_files.write_gguf(model, tmp_path / "b.gguf", "TQ2_0"))
    (tmp_path / "cut.gguf").write_bytes(Path(extra).read_bytes()[:100_000])
    assert "not a whole GGUF file" in refusal(tmp_path / "cut.gguf")
    assert "No such file" in refusal(tmp_path / "none.gguf")
