"""A wrong head still gives the right text, so its logits are compared with an independent implementation's."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from minedraft.engine import metrics as names
from minedraft.errors import StartupError, WorkerError
from minedraft.protocol import Batch, Row
from minedraft.scheduling.step import Mode, Plan
from support import heads
from support.engines import Described, Harness, load_with_head, load_worker, worker_settings
from support.oracle import Oracle

ONE_OF_EACH = ["eagle", "eagle3, speculators", "glm4_moe", "gemma4", "dflash, z-lab", "dspark"]


class Watched:
    """A target and its head, with every logit that the head drafts from compared as it is made."""

    def __init__(self, case, expected, **options):
        self.pair = load_with_head(case.target, case.head, case.method, **options)
        self.rounds, self.batch_sizes = [], set()
        step = self.pair[1].method.step

        def watched(state, turn):
            made = step(state, turn)
            anchors = turn.paged.positions + 1 - turn.depth
            wanted = expected[anchors, turn.depth]
            torch.testing.assert_close(made.scores, wanted[:, :-1], atol=1e-4, rtol=0)
            stated = torch.full_like(wanted[:, -1], torch.nan) if made.confidence is None else made.confidence
            torch.testing.assert_close(stated, wanted[:, -1], atol=1e-4, rtol=0, equal_nan=True)
            self.rounds += [] if turn.depth else anchors.tolist()
            self.batch_sizes.add(len(anchors))
            return made

        self.pair[1].method.step = watched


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
    watched = Watched(case, expected)
    assert watched.pair[1].describe().method == ("mtp" if name in heads.LIVE[1:] else name.split(",")[0])
    answers = heads.run(watched.pair, "sequential", max_num_batched_tokens=32)
    assert len(watched.rounds) >= 9 and max(watched.batch_sizes) > 1
    assert (
        0 < sum(each.request.accepted_tokens for each in answers) < sum(each.request.draft_tokens for each in answers)
    )


@pytest.mark.parametrize("name", ["eagle3, speculators, every switch", "dflash, z-lab"])
@pytest.mark.parametrize("forward", ["generic", "torch"])
def test_every_forward_has_the_same_taps(cases, name, forward, monkeypatch):
    if forward == "torch":
        monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    watched = Watched(*cases(name), fuse=forward != "generic")
    heads.run(watched.pair)
    assert len(watched.rounds) >= 9


def submit(harness, index, **changes):
    parameters = {"max_tokens": heads.OUTPUT, "ignore_eos": True, "temperature": heads.TEMPERATURE, "seed": index}
    return harness.submit(heads.PROMPTS[index], **parameters | changes)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_drafters_state_stays_right_whatever_the_scheduler_does(cases, name):
    watched = Watched(*cases(name))
    plain = [answer.ids for answer in heads.run(watched.pair, "plain")]
    assert not watched.rounds
    for mode, extra in (("parallel", 0), ("auto", 0), ("parallel", 1)):
        harness = Harness(
            *watched.pair, mode, heads.K - extra, extra_draft_tokens=extra, max_num_seqs=3, max_num_batched_tokens=7
        )
        answers = [submit(harness, index) for index in range(3)]
        harness.finish()
        assert [answer.ids for answer in answers] == plain
        assert mode == "auto" or harness.metric(names.STEPS, "parallel")

    # A prefix hit, which may go no further than the drafter's own.
    watched.rounds.clear()
    again = submit(harness, 2)
    harness.finish()
    assert again.ids == plain[2] and harness.metric(names.CACHE_HITS) == 28 and watched.rounds

    # Preemption.
    harness = Harness(Described(watched.pair[0], num_blocks=16), watched.pair[1], "parallel", heads.K)
    answers = [submit(harness, index) for index in range(3)]
    while not harness.scheduler.totals.preemptions:
        harness.step()
        assert not harness.scheduler.idle
    watched.rounds.clear()
    harness.finish()
    assert [answer.ids for answer in answers] == plain and max(watched.rounds) > 30

    # A spell with no drafting.
    harness = Harness(*watched.pair, "sequential", heads.K)
    answer, planner = submit(harness, 1), harness.engine.planner
    planner.plan, usual = lambda: Plan(Mode.PLAIN), planner.plan
    watched.rounds.clear()
    harness.step(5)
    planner.plan = usual
    harness.finish()
    assert answer.ids == plain[1] and min(watched.rounds) == len(heads.PROMPTS[1]) + 4


def test_choices_share_their_prompt_and_all_get_drafts(cases):
    case, _ = cases("eagle")
    harness = Harness(*load_with_head(case.target, case.head), "sequential", heads.K)
    answer = submit(harness, 2, n=3, repetition_penalty=1.3)
    harness.step(4)
    assert all(
        sequence.draft.blocks[:7] == harness.scheduler.running[0].draft.blocks[:7]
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
def test_the_verifier_sends_only_what_is_declared_and_confirmed(cases, name, width, last):
    case, _ = cases(name)
    verifier, _ = load_with_head(case.target, case.head)
    following = Oracle(case.target).greedy([5, 6], 2)
    drafts = torch.tensor([following[0], (following[1] + 1) % 32, 7])
    rows = [
        Row(0, [5, 6], [0, 1], 1, 0, 3, keep_features=True),
        Row(0, [9] * 4, [2], 1),
        Row(0, [8] * 4, [3], keep_features=True),
    ]
    verdict, sent = verifier.verify(Batch(rows), [drafts])
    assert verdict.feature_counts == [3, 0, 4] and len(sent) == 4 * (7 * width + 2 * last)
    assert verifier.verify(Batch(rows[1:2]), [])[1] is None


class Failing(Described):
    calls = 0

    def draft(self, batch, forwarded):
        self.calls += 1
        if self.calls > 2:
            raise WorkerError("gone")
        return self._worker.draft(batch, forwarded)


@pytest.mark.parametrize("trouble", ["a full pool", "a short context", "a failure"])
def test_a_head_that_cannot_keep_up_costs_only_drafts(cases, trouble):
    watched = Watched(*cases("dspark"))
    verifier, drafter = watched.pair
    limits = {"num_blocks": 9} if trouble == "a full pool" else {"max_model_len": 22}
    drafter = Failing(drafter) if trouble == "a failure" else Described(drafter, **limits)
    answers = heads.run((verifier, drafter))
    assert [answer.ids for answer in answers] == [answer.ids for answer in heads.run(watched.pair, "plain")]
    assert answers[0].request.draft_tokens and not answers[2].request.draft_tokens
    assert trouble != "a failure" or drafter.calls == 3


@pytest.mark.parametrize("name", ONE_OF_EACH)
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
    with pytest.raises(StartupError, match="does not send the features"):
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
        ("dflash, z-lab", {"architectures": ["DFlash2DraftModel"]}, "'dflash2' head"),
        ("dflash, z-lab", {"block_size": None}, "its config has no block_size"),
        ("dspark", {"markov_head_type": "lstm"}, "Markov head of type 'lstm'"),
        ("dspark", {"enable_confidence_head": False}, "variant with the tensor confidence_head.proj.bias"),
        ("gemma4", {"backbone_hidden_size": 48}, "hidden size is 48 and not 32"),
        ("glm4_moe", {"num_nextn_predict_layers": 0, "num_mtp_layers": 0}, "declares no MTP layer"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, name, changes, message):
    case = heads.build(name, tmp_path)
    config = Path(case.head, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=f"cannot draft for .*{message}"):
        load_with_head(case.target, case.head, case.method)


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


def test_the_method_must_be_the_checkpoints(cases, tiny_folders):
    case, _ = cases("dspark")
    with pytest.raises(StartupError, match=r"given as 'eagle3', and .* is for 'dspark'"):
        load_with_head(case.target, case.head, "eagle3")
    with pytest.raises(StartupError, match="native MTP is supported for GLM"):
        load_with_head(tiny_folders[0], tiny_folders[0], "mtp")
