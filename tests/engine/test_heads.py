"""Draft heads. A wrong head still gives the right text, so its logits are compared with another implementation's."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from minedraft.checkpoints.workers import read_drafter
from minedraft.engine.metrics import definitions as names
from minedraft.errors import StartupError, WorkerError
from minedraft.protocol import VerifyRow
from minedraft.scheduling.step import Mode, Plan
from support import heads
from support.engines import Described, Harness, load_with_head, load_worker, new_requests, verify, worker_settings
from support.oracle import Oracle

ONE_OF_EACH = ["eagle", "eagle3, speculators", "glm4_moe", "gemma4", "dflash, z-lab", "dspark"]
DFLASH2 = pytest.param("dflash, version 2, z-lab", marks=pytest.mark.slow)


class CheckedPair:
    """A verifier and a drafter whose every draft step is compared with `expected`. `rounds` has the anchors seen."""

    def __init__(self, case, expected, **options):
        self.pair = load_with_head(case.target, case.head, case.method, **options)
        self.rounds, self.batch_sizes = [], set()
        step = self.pair[1].proposer.step

        def checked(state, inputs):
            made = step(state, inputs)
            anchors = inputs.forward_context.positions + 1 - inputs.depth
            wanted = expected[anchors, inputs.depth]
            torch.testing.assert_close(made.scores, wanted[:, :-1], atol=1e-4, rtol=0)
            confidence = torch.full_like(wanted[:, -1], torch.nan) if made.confidence is None else made.confidence
            torch.testing.assert_close(confidence, wanted[:, -1], atol=1e-4, rtol=0, equal_nan=True)
            self.rounds += [] if inputs.depth else anchors.tolist()
            self.batch_sizes.add(len(anchors))
            return made

        self.pair[1].proposer.step = checked


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    made = {}

    def case(name):
        if name not in made:
            built = heads.build(name, tmp_path_factory.mktemp("case"))
            made[name] = built, built.expected()
        return made[name]

    return case


@pytest.mark.parametrize("name", heads.names())
def test_draft_logits_equal_the_independent_implementation(cases, name):
    case, expected = cases(name)
    assert expected[expected.isfinite()].std() > 0.5
    checked = CheckedPair(case, expected)
    assert checked.pair[1].describe().method == ("mtp" if name in heads.FROM_TRANSFORMERS[1:] else name.split(",")[0])
    answers = heads.run(checked.pair, "sequential", max_num_batched_tokens=32)
    assert len(checked.rounds) >= 9 and max(checked.batch_sizes) > 1
    assert (
        0 < sum(each.request.accepted_tokens for each in answers) < sum(each.request.draft_tokens for each in answers)
    )


@pytest.mark.parametrize("name", ["eagle3, speculators, every switch", "dflash, z-lab"])
@pytest.mark.parametrize("forward", ["generic", "torch"])
def test_every_forward_gives_the_head_the_same_hidden_states(cases, name, forward, monkeypatch):
    if forward == "torch":
        monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    checked = CheckedPair(*cases(name), fuse=forward != "generic")
    heads.run(checked.pair)
    assert len(checked.rounds) >= 9


def test_use_swa_makes_every_layer_slide_both_ways(tmp_path):
    case = heads.build("dflash, z-lab", tmp_path)
    file = Path(case.head, "config.json")
    config = json.loads(file.read_text())
    config["dflash_config"] |= {"use_swa": True, "swa_window_size": 3}
    file.write_text(json.dumps(config))
    head = read_drafter(worker_settings(case.head), worker_settings(case.target)).head
    assert [layer.window for layer in head.architecture.layers] == [3, 3] and head.block.causal == (False, False)


@pytest.mark.slow
def test_dflash2_leaves_the_output_unchanged_when_no_candidate_is_allowed(cases):
    case, _ = cases("dflash, version 2, speculators")
    pair, outputs = load_with_head(case.target, case.head), []
    for mode in ("plain", "sequential"):
        harness = Harness(*pair, mode, heads.K)
        answers = [submit(harness, index, allowed_token_ids=[5, 9], top_k=3) for index in range(3)]
        harness.finish()
        outputs.append([answer.ids for answer in answers])
    assert outputs[0] == outputs[1] and all(len(ids) == heads.OUTPUT for ids in outputs[1])


def submit(harness, index, **changes):
    parameters = {"max_tokens": heads.OUTPUT, "ignore_eos": True, "temperature": heads.TEMPERATURE, "seed": index}
    return harness.submit(heads.PROMPTS[index], **parameters | changes)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, DFLASH2])
def test_draft_logits_stay_correct_through_prefix_hits_preemption_and_plain_steps(cases, name):
    checked = CheckedPair(*cases(name))
    plain = [answer.ids for answer in heads.run(checked.pair, "plain")]
    assert not checked.rounds
    for mode, extra in (("parallel", 0), ("parallel", 1)):
        harness = Harness(
            *checked.pair, mode, heads.K - extra, extra_draft_tokens=extra, max_num_seqs=3, max_num_batched_tokens=7
        )
        answers = [submit(harness, index) for index in range(3)]
        harness.finish()
        assert [answer.ids for answer in answers] == plain
        assert harness.metric(names.STEPS, "parallel")

    # A prefix cache hit, limited to what the drafter has cached too.
    checked.rounds.clear()
    again = submit(harness, 2)
    harness.finish()
    assert again.ids == plain[2] and harness.metric(names.CACHE_HITS) == 28 and checked.rounds

    # Preemption.
    harness = Harness(Described(checked.pair[0], num_blocks=16), checked.pair[1], "parallel", heads.K)
    answers = [submit(harness, index) for index in range(3)]
    while not harness.scheduler.stats.preemptions:
        harness.step()
        assert not harness.scheduler.idle
    checked.rounds.clear()
    harness.finish()
    assert [answer.ids for answer in answers] == plain and max(checked.rounds) > 30

    # Some steps without drafting.
    harness = Harness(*checked.pair, "sequential", heads.K)
    answer, planner = submit(harness, 1), harness.engine.planner
    planner.plan, usual = lambda: Plan(Mode.PLAIN), planner.plan
    checked.rounds.clear()
    harness.step(5)
    planner.plan = usual
    harness.finish()
    assert answer.ids == plain[1] and min(checked.rounds) == len(heads.PROMPTS[1]) + 4


@pytest.mark.parametrize("name", ["eagle", "eagle3, speculators", "dflash, z-lab"])
def test_a_head_gets_the_hidden_states_of_an_accepted_sibling(cases, name):
    checked = CheckedPair(*cases(name))
    harness = Harness(*checked.pair, k=heads.K, siblings=40, max_num_batched_tokens=256)
    answers = [submit(harness, index) for index in range(len(heads.PROMPTS))]
    harness.finish()
    assert harness.metric(names.SIBLINGS_ACCEPTED) and not harness.metric(names.FAILURES, "drafter")
    assert [answer.ids for answer in answers] == [answer.ids for answer in heads.run(checked.pair, "plain")]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_auto_drafts_with_a_cheap_head_and_gives_plains_tokens(cases, name):
    """The first plans come from the pass times that the workers report, which here make drafting nearly free."""
    checked = CheckedPair(*cases(name))
    verifier, drafter = (
        Described(worker, pass_seconds=((1, seconds), (64, seconds)))
        for worker, seconds in zip(checked.pair, (10.0, 1e-4), strict=True)
    )
    answers = heads.run((verifier, drafter), "auto", max_num_batched_tokens=64)
    assert checked.rounds and sum(answer.request.draft_tokens for answer in answers) > 0
    assert [answer.ids for answer in answers] == [answer.ids for answer in heads.run(checked.pair, "plain")]


def test_choices_share_their_prompt_and_all_get_drafts(cases):
    case, _ = cases("eagle")
    harness = Harness(*load_with_head(case.target, case.head), "sequential", heads.K)
    answer = submit(harness, 2, n=3, repetition_penalty=1.3)
    harness.step(4)
    assert all(
        sequence.draft.block_tables[0][:7] == harness.scheduler.running[0].draft.block_tables[0][:7]
        for sequence in harness.scheduler.running
    )
    harness.finish()
    assert harness.metric(names.CACHE_HITS) == 2 * 28
    for choice in range(3):
        Oracle(case.target).check(
            heads.PROMPTS[2],
            answer.ids_of(choice),
            choice,
            temperature=heads.TEMPERATURE,
            seed=2,
            repetition_penalty=1.3,
        )


@pytest.mark.parametrize(
    ("name", "width", "last"), [("eagle", 32, 0), ("dspark", 96, 0), ("gemma4", 2 * 32 + 2 * 32, 32)]
)
def test_the_verifier_sends_hidden_states_only_for_the_rows_that_ask(cases, name, width, last):
    case, _ = cases(name)
    verifier, _ = load_with_head(case.target, case.head)
    following = Oracle(case.target).greedy([5, 6], 2)
    drafts = torch.tensor([following[0], (following[1] + 1) % 32, 7], dtype=torch.int32)
    rows = [
        VerifyRow(0, 0, 5, num_drafts=3, return_hidden_states=True),
        VerifyRow(1, 0, 4),
        VerifyRow(2, 0, 4, sample=False, return_hidden_states=True),
    ]
    update = new_requests([[5, 6], [9] * 4, [8] * 5])
    output, sent = verify(verifier, rows, update, [drafts])
    assert output.tokens[0] == following and len(sent) == 4 * (9 * width + 2 * last)
    assert verify(verifier, rows[1:2], update)[1] is None


class Failing(Described):
    calls = 0

    def draft(self, command, forwarded):
        self.calls += 1
        if self.calls > 2:
            raise WorkerError("gone")
        return self._worker.draft(command, forwarded)


@pytest.mark.parametrize("problem", ["a full cache", "a short context", "a failure"])
def test_a_limited_or_failing_head_does_not_change_the_output(cases, problem):
    checked = CheckedPair(*cases("dspark"))
    verifier, drafter = checked.pair
    limits = {"num_blocks": 9} if problem == "a full cache" else {"max_model_len": 22}
    drafter = Failing(drafter) if problem == "a failure" else Described(drafter, **limits)
    answers = heads.run((verifier, drafter))
    assert [answer.ids for answer in answers] == [answer.ids for answer in heads.run(checked.pair, "plain")]
    assert answers[0].request.draft_tokens and not answers[2].request.draft_tokens
    assert problem != "a failure" or drafter.calls == 3


@pytest.mark.parametrize("name", [*ONE_OF_EACH, DFLASH2])
def test_an_int8_head_beside_a_bfloat16_target_still_drafts(cases, name):
    case, _ = cases(name)
    verifier, _ = load_with_head(case.target, case.head, case.method, dtype="bfloat16")
    partner = worker_settings(case.target, dtype="bfloat16")
    drafter = load_worker(case.head, drafting=True, dtype="auto", method=case.method, partner=partner)
    answers = heads.run((verifier, drafter))
    assert sum(each.request.accepted_tokens for each in answers) >= 5


def test_ahead_is_refused_with_the_reason(cases):
    case, _ = cases("eagle")
    with pytest.raises(StartupError, match="'ahead' cannot suit eagle: such a head needs the target's hidden states"):
        Harness(*load_with_head(case.target, case.head), "ahead")


def test_a_verifier_that_does_not_know_of_the_head_is_refused(cases):
    case, _ = cases("eagle")
    with pytest.raises(StartupError, match="does not send the hidden states"):
        Harness(load_worker(case.target), load_with_head(case.target, case.head)[1])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle, no bias", {"hidden_size": 64}, "another target, whose hidden size is 64 and not 32"),
        ("eagle, no bias", {"vocab_size": 99}, "another target, whose vocabulary is 99 and not 32"),
        (
            "eagle, no bias",
            {"intermediate_size": 20},
            r"tensor layers.0.mlp.gate_proj.weight is \[24, 32\] and should be \[20, 32\]",
        ),
        ("eagle, no bias", {"kv_lora_rank": 8}, "latent attention"),
        ("eagle, no bias", {"speculators_model_type": "eagle"}, "'eagle' head in the speculators format"),
        (
            "eagle3, speculators",
            {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]},
            "after layer 16, and the target has 8",
        ),
        ("eagle3, speculators", {"speculators_model_type": "peagle"}, "'peagle' head"),
        ("eagle3, speculators", {"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
        ("eagle3, speculators", {"transformer_layer_config": 5}, "its config cannot be read"),
        ("dflash, z-lab", {"num_target_layers": 36}, "another target, whose layer count is 36 and not 8"),
        ("dflash, z-lab", {"architectures": ["DFlash2DraftModel"]}, "its config has no conv_kernel_size"),
        ("dflash, version 2, z-lab", {"no_rope_layers": [0]}, "variant with no_rope_layers"),
        ("dflash, version 2, speculators", {"conv_group_size": 5}, "conv_group_size does not divide"),
        ("dflash, version 2, speculators", {"selector_top_k": 33}, "selector_top_k is larger than"),
        ("dflash, version 2, speculators", {"selector_rank": 0}, "selector_rank cannot be 0"),
        ("dflash, version 2, speculators", {"draft_vocab_size": 24}, "reduced vocabulary"),
        ("dflash, z-lab", {"is_neox_style": False}, "variant with is_neox_style"),
        ("dflash, z-lab", {"architectures": ["DominoDraftModel"]}, "'domino' head"),
        ("dflash, z-lab", {"shift_label": True}, "its own projector_type or shift_label"),
        ("dflash, z-lab", {"block_size": 4.5}, "must be integers"),
        ("dflash, z-lab", {"layer_types": ["linear_attention"] * 2}, "its layer_types must be"),
        ("dflash, z-lab", {"rms_norm_eps": -1.0}, "rms_norm_eps cannot be -1.0"),
        ("dflash, z-lab", {"rope_parameters": {"rope_type": "spiral"}}, "this type of RoPE"),
        ("eagle3, SpecForge", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state off"),
        ("eagle3, SpecForge", {"draft_vocab_size": "24"}, "draft_vocab_size cannot be '24'"),
        ("eagle3, speculators", {"eagle_aux_hidden_state_layer_ids": [1, 2.5, 4]}, "layer ids must be integers"),
        ("eagle3, speculators", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("eagle3, speculators", {"quantization": {"bits": 4}}, "quantised heads are not supported"),
        ("dflash, z-lab", {"block_size": None}, "its config has no block_size"),
        ("dspark", {"markov_head_type": "lstm"}, "Markov head of type 'lstm'"),
        ("dspark", {"enable_confidence_head": False}, "variant with the tensor confidence_head.proj.bias"),
        ("gemma4", {"backbone_hidden_size": 48}, "hidden size is 48 and not 32"),
        ("glm4_moe", {"num_nextn_predict_layers": 0, "num_mtp_layers": 0}, "declares no MTP layer"),
    ],
)
def test_a_mismatched_or_unsupported_head_is_refused_with_the_reason(tmp_path, name, changes, message):
    case = heads.build(name, tmp_path)
    config = Path(case.head, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=f"cannot draft for .*{message}") as raised:
        load_with_head(case.target, case.head, case.method)
    assert "tensor" in message or "config.json" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("dspark", "layers.1.self_attn.k_proj.weight"),
        ("dspark", "lm_head.weight"),
        ("glm4_moe", "model.layers.2.hnorm.weight"),
        ("gemma4", "pre_projection.weight"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, tensor):
    case = heads.build(name, tmp_path)
    file = Path(case.head, "model.safetensors")
    save_file({key: value for key, value in load_file(file).items() if key != tensor}, file, {"format": "pt"})
    with pytest.raises(StartupError, match=f"lacks the tensor {tensor}"):
        load_with_head(case.target, case.head, case.method)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_never_run(tmp_path):
    case = heads.build("eagle", tmp_path)
    Path(case.head, "pytorch_model.bin").write_bytes(pickle.dumps({"fc.weight": Touch(tmp_path / "ran")}, protocol=2))
    with pytest.raises(StartupError, match="a pickle of more than tensors"):
        load_with_head(case.target, case.head)
    assert not (tmp_path / "ran").exists()


def test_a_method_that_differs_from_the_checkpoints_is_refused(cases, tiny_folders):
    case, _ = cases("dspark")
    with pytest.raises(StartupError, match=r"given as 'eagle3', and .* is for 'dspark'"):
        load_with_head(case.target, case.head, "eagle3")
    with pytest.raises(StartupError, match="native MTP is supported for GLM"):
        load_with_head(tiny_folders[0], tiny_folders[0], "mtp")
