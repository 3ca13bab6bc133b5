"""Structured output in the engine."""

import json
import re
import threading

import jsonschema
import pytest
import torch

from minedraft.engine.inputs import grammar_check
from minedraft.engine.metrics import definitions as names
from minedraft.errors import InvalidRequestError
from minedraft.sampling import grammar_cache
from support import heads
from support.engines import SPECULATIVE_MODES, Harness, load_with_head, load_worker
from support.schemas import SCHEMAS

PROMPT = [9, 8, 7]


def answers_to_schemas(harness):
    sampling = {"temperature": 0.8, "max_tokens": 80, "n": 2, "repetition_penalty": 1.1}
    answers = [harness.submit(PROMPT, guided_json=schema, seed=seed, **sampling) for seed, schema in enumerate(SCHEMAS)]
    answers.append(harness.submit(PROMPT, seed=0, **sampling))  # in the same passes, without a grammar
    harness.finish()
    return answers


def optional_properties(count):
    return {"type": "object", "properties": {f"p{index}": {"type": "boolean"} for index in range(count)}}


def test_an_object_with_hundreds_of_optional_properties_can_be_written(tiny_pair, tiny_oracle):
    schema = optional_properties(600) | {"additionalProperties": False}
    bias = dict.fromkeys(tiny_oracle.encode('",0'), 100)
    answer = Harness(tiny_pair[0]).generate(PROMPT, guided_json=schema, logit_bias=bias, max_tokens=20)
    assert answer.reason == "length" and re.match(r'\{"p0": \w+, "p\d', answer.text)


def test_every_mode_gives_plains_tokens_also_under_preemption(tiny_pair, tiny_folders):
    plain = answers_to_schemas(Harness(tiny_pair[0]))
    for answer, schema in zip(plain, SCHEMAS, strict=False):
        jsonschema.validate(json.loads(answer.text), schema)
    small = load_worker(tiny_folders[0], num_kv_blocks=32, max_model_len=128)
    for mode in SPECULATIVE_MODES:
        harness = Harness(small, tiny_pair[1], mode, extra_draft_tokens=2)
        answers = answers_to_schemas(harness)
        assert [(each.ids, each.ids_of(1)) for each in answers] == [(each.ids, each.ids_of(1)) for each in plain]
        assert harness.metric(names.PREEMPTIONS) and (mode == "auto" or harness.metric(names.ACCEPTED))


@pytest.mark.parametrize("mode", ["plain", "ahead"])
def test_only_its_own_request_waits_while_a_slow_grammar_compiles(tiny_pair, monkeypatch, mode):
    regex = "[a-z]{9}" + mode
    expected = Harness(tiny_pair[0]).generate(PROMPT, guided_regex=regex, max_tokens=20).ids
    release, compile_now = threading.Event(), grammar_cache.compiled
    monkeypatch.setattr(grammar_check, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(grammar_cache, "compiled", lambda *arguments: release.wait(60) and compile_now(*arguments))
    harness = Harness(*tiny_pair, mode)
    running = harness.submit(PROMPT, max_tokens=200, ignore_eos=True)
    waiting = harness.submit(PROMPT, guided_regex=f"({regex})", max_tokens=20)
    later = harness.submit(PROMPT, max_tokens=3, ignore_eos=True)
    for _ in range(12):
        harness.engine.step()
    assert len(running.ids) > 3 and len(later.ids) == 3 and not waiting.ids
    release.set()
    harness.finish()
    assert waiting.ids == expected


def test_each_token_is_the_targets_best_among_those_allowed(tiny_pair, tiny_oracle):
    answer = Harness(*tiny_pair).generate(PROMPT, guided_regex="[a-z]{30}", max_tokens=40)
    letters = torch.tensor(tiny_oracle.encode("abcdefghijklmnopqrstuvwxyz"))
    best = letters[tiny_oracle.logits(PROMPT, answer.ids)[:30, letters].argmax(1)]
    assert answer.ids[:30] == best.tolist() and (len(answer.ids), answer.reason) == (31, "stop")


@pytest.mark.parametrize("mode", ["sequential", "ahead"])
def test_the_drafter_keeps_to_the_grammar_too(tiny_pair, tiny_folders, mode):
    harness = Harness(tiny_pair[0], load_worker(tiny_folders[0], drafting=True), mode)
    assert harness.generate(PROMPT, guided_regex="[a-z ]{200}", max_tokens=60).acceptance == 1


@pytest.mark.parametrize("name", ["ngram", "eagle3, speculators", "dspark"])
def test_drafters_that_know_less_of_the_grammar_change_nothing(name, tiny_folders, tmp_path):
    if name == "ngram":
        pair = load_worker(tiny_folders[0]), load_worker("ngram", method="ngram", prompt_lookup_min=1)
    else:
        case = heads.build(name, tmp_path)
        pair = load_with_head(case.target, case.head, case.method)
    prompt, wanted = [19, 20, 16, 21, 22, 16, 23], {"guided_regex": "([0-4]{2,4},){5}[5-9]", "max_tokens": 40}
    answer = Harness(*pair, k=3).generate(prompt, **wanted)
    assert answer.ids == Harness(pair[0]).generate(prompt, **wanted).ids and answer.request.draft_tokens
    assert re.fullmatch(wanted["guided_regex"], answer.text)


@pytest.mark.parametrize(
    ("parameters", "pattern"),
    [
        ({"structured_outputs": {"choice": ['a "b"', "聪\n🦜"]}}, 'a "b"|聪\n🦜'),
        ({"guided_decoding": '{"regex": "[xy]{3}", "json": null, "backend": "other"}'}, "[xy]{3}"),
        ({"response_format": {"type": "regex", "regex": "a/b"}}, "a/b"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {96: 100}}, r"\{\}"),
        ({"guided_grammar": 'root ::= "a" [0-9]'}, "a[0-9]"),
        ({"structured_outputs": {"grammar": 'start: "yes" | "no"'}}, "yes|no"),
        ({"guided_regex": "a+", "min_tokens": 5, "logit_bias": {2: 100}}, "a{5}"),
        ({"guided_regex": "ab", "min_tokens": 5}, "ab"),
        ({"guided_regex": "ab", "ignore_eos": True, "stop_token_ids": [77]}, "ab"),
    ],
    ids=str,
)
def test_each_spelling_and_the_ways_to_end(tiny_pair, parameters, pattern):
    answer = Harness(*tiny_pair).generate(PROMPT, **parameters)
    assert re.fullmatch(pattern, answer.text) and answer.reason == "stop"


def chain(name, length=15_000):
    links = (f"{name}{index}: {name}{index + 1}" for index in range(length))
    return "\n".join([f"start: {name}0", *links, f'{name}{length}: "a"'])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"guided_json": {"type": "what"}}, "guided_json cannot be used: Invalid type"),
        ({"guided_json": {"$ref": "#"}}, "guided_json cannot be used"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": "{"}, "guided_json is not valid JSON"),
        ({"guided_regex": "(a"}, "guided_regex cannot be used"),
        ({"guided_choice": [1]}, "guided_choice must be a list of strings"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "both constrain"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag is not supported"),
        ({"guided_grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "guided_grammar"),
        ({"guided_grammar": chain("r")}, "too large or too complex"),
        ({"guided_json": optional_properties(7000)}, "7000 optional properties in a row; the limit is 2000"),
        ({"guided_regex": "a?" * 100_000}, "too large or too complex"),
    ],
    ids=range(13),
)
def test_a_bad_grammar_is_refused_by_name(tiny_pair, parameters, message):
    with pytest.raises(InvalidRequestError, match=message):
        Harness(*tiny_pair).submit(PROMPT, **parameters)


@pytest.mark.parametrize("mode", ["plain", "parallel"])
def test_a_grammar_that_leads_nowhere_fails_its_request_alone(tiny_pair, tiny_oracle, mode):
    harness = Harness(*tiny_pair, mode)
    doomed = harness.submit(PROMPT, guided_grammar='start: "abcdef" never\nnever: never "x"', n=2)
    healthy = harness.generate(PROMPT, max_tokens=30, ignore_eos=True)
    assert isinstance(doomed.error, InvalidRequestError) and doomed.text == "abcdef"
    assert healthy.ids == tiny_oracle.greedy(PROMPT, 30)
