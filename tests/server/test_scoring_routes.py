"""`echo`, `prompt_logprobs` and `max_tokens: 0` on the gateway's routes, against transformers' logits."""

import itertools

import pytest

from minedraft.gateway import limits
from minedraft.gateway.apis.scoring import echoed_texts
from minedraft_client import Completion
from support.http import call

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TEXT = "Où est 🦉<|end|>?"
GREEDY = {"temperature": 0, "ignore_eos": True}


def logprobs_of(oracle, ids):
    """The logprob of each token after the first, and the whole distribution at each of those positions."""
    rows = oracle.logits(ids[:1], ids[1:]).log_softmax(-1)
    return pytest.approx([float(row[id_]) for row, id_ in zip(rows, ids[1:], strict=True)], abs=1e-4), rows


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt_and_then_the_answer(gateway_url, tiny_oracle, as_ids, max_tokens):
    prompt = tiny_oracle.encode(TEXT)
    body = {"prompt": prompt if as_ids else TEXT, "echo": True, "logprobs": 1, "max_tokens": max_tokens, **GREEDY}
    answer = call(gateway_url, COMPLETIONS, body).json
    (choice,) = answer["choices"]
    columns = choice["logprobs"]
    expected, rows = logprobs_of(tiny_oracle, prompt + tiny_oracle.greedy(prompt, 3)[:max_tokens])
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
    assert columns["token_logprobs"][1:] == expected
    best = [max(top.values()) for top in columns["top_logprobs"][1:]]  # lm-eval's test of a greedy token
    assert best == pytest.approx(rows.max(-1).values.tolist(), abs=1e-4)
    assert choice["text"].startswith(TEXT) and "".join(columns["tokens"]) == choice["text"]
    assert columns["text_offset"] == [0, *itertools.accumulate(map(len, columns["tokens"][:-1]))]
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", max_tokens)
    assert "prompt_logprobs" not in choice


def test_each_choice_of_each_prompt_has_its_own_echo_also_in_a_stream(gateway_url):
    """The second prompt is long enough to be decoded and formatted off the event loop."""
    prompts = ["one", "two " * 100]
    body = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 5, "max_tokens": 3, "seed": 1, "ignore_eos": True}
    chunks = [event["choices"][0] for event in call(gateway_url, COMPLETIONS, body | {"stream": True}).events]
    for index, whole in enumerate(call(gateway_url, COMPLETIONS, body).json["choices"]):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert "".join(chunk["text"] for chunk in own) == whole["text"] and whole["text"].startswith(
            prompts[index // 2]
        )
        for name in ("tokens", "text_offset"):
            assert [value for chunk in own for value in chunk["logprobs"][name]] == whole["logprobs"][name]
        assert len(whole["logprobs"]["tokens"]) == len(prompts[index // 2]) + 3


@pytest.mark.parametrize(
    ("fields", "text"),
    [({"prompt": "abcdef", "truncate_prompt_tokens": 2}, "ef"), ({"prompt": "abc", "return_token_ids": True}, "")],
)
def test_echo_repeats_only_what_the_model_saw_and_gives_way_to_token_ids(gateway_url, fields, text):
    assert call(gateway_url, COMPLETIONS, {"echo": True, "max_tokens": 0, **fields}).json["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("given", "expected"),
    [("s b", ["", "s", " b", ""]), ("S B", ["<s>", " s", " b", "</s>"]), ([1, 5, 6, 2], ["<s>", " s", " b", "</s>"])],
)
def test_what_the_tokenizer_added_to_a_text_is_not_echoed(given, expected):
    assert echoed_texts(Completion([], 4, 0, 0, prompt_token_texts=["<s>", " s", " b", "</s>"]), given) == expected


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_prompt_logprobs_have_vllms_form(gateway_url, tiny_oracle, route):
    ids = tiny_oracle.chat("Hi")
    prompt = {"messages": HI} if route == CHAT else {"prompt": ids, "echo": True, "logprobs": 4}
    answer = call(gateway_url, route, {**prompt, "prompt_logprobs": 2, "max_tokens": 0}).json
    first, *positions = (answer if route == CHAT else answer["choices"][0])["prompt_logprobs"]
    expected, rows = logprobs_of(tiny_oracle, ids)
    own = [position[str(id_)] for position, id_ in zip(positions, ids[1:], strict=True)]
    assert first is None and [entry["logprob"] for entry in own] == expected
    assert "".join(entry["decoded_token"] for entry in own) == tiny_oracle.tokenizer.decode(ids[1:])
    for position, entry, row, id_ in zip(positions, own, rows, ids[1:], strict=True):
        assert set(map(int, position)) == {id_, *row.topk(2).indices.tolist()}
        assert entry["rank"] == (row >= row[id_]).sum()


def test_too_many_prompt_logprobs_in_one_response_are_refused(gateway_url, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_LOGPROBS", 100)
    body = {"prompt": ["x" * 10] * 2, "prompt_logprobs": 2, "max_tokens": 0}
    assert call(gateway_url, COMPLETIONS, body).status == 200
    assert call(gateway_url, COMPLETIONS, body | {"n": 2}).json["error"]["param"] == "prompt_logprobs"


@pytest.mark.parametrize(("role", "echoed"), [("assistant", "Once"), ("user", "")])
def test_a_chat_echoes_the_assistants_last_message(gateway_url, role, echoed):
    body = {"messages": [*HI, {"role": role, "content": "Once"}], "max_tokens": 4, **GREEDY}
    plain, echo = (call(gateway_url, CHAT, body | {"echo": each}).json["choices"][0] for each in (False, True))
    assert echo["message"]["content"] == echoed + plain["message"]["content"]


def test_anthropics_max_tokens_0_only_fills_the_prefix_cache(gateway_url):
    body = {"messages": [{"role": "user", "content": "Only warm the cache. " * 5}], "max_tokens": 0}
    first, second = (call(gateway_url, "/v1/messages", body).json for _ in range(2))
    assert (first["stop_reason"], first["usage"]["output_tokens"]) == ("max_tokens", 0)
    assert second["usage"]["cache_read_input_tokens"] > 0
