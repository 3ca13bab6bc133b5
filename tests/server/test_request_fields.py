"""Scoring and vLLM's further request fields, through Triton's tensors and the client."""

import json

import pytest
import torch

from minedraft_client import Client

TEXT = "héllo<|end|> wörld"


def expected_logprobs(oracle, prompt):
    logprobs = oracle.model(torch.tensor([prompt])).logits[0].log_softmax(1)
    return [float(row[token]) for row, token in zip(logprobs, prompt[1:], strict=False)]


@pytest.mark.parametrize("model", ["orchestrator", "oneshot"])
def test_prompt_logprobs_are_a_tensor(tiny_server, tiny_oracle, model):
    prompt = tiny_oracle.encode(TEXT)
    body = {"text_input": TEXT, "max_tokens": 0, "prompt_logprobs": 1, "return_prompt_logprobs": True}
    _, answer = tiny_server.generate(model, **body)
    first, *positions = json.loads(answer["prompt_logprobs"])
    assert first is None and answer["text_output"] == TEXT
    got = [position[str(token)]["logprob"] for position, token in zip(positions, prompt[1:], strict=True)]
    assert got == pytest.approx(expected_logprobs(tiny_oracle, prompt), abs=1e-3)
    assert all(min(entry["rank"] for entry in position.values()) == 1 for position in positions)


@pytest.mark.parametrize(("protocol", "repeats"), [("grpc", 1), ("http", 20)])
def test_the_client_gets_the_prompts_scores_in_the_first_chunk(tiny_server, tiny_oracle, protocol, repeats):
    text = TEXT * repeats
    prompt = tiny_oracle.encode(text)
    with Client(getattr(tiny_server, protocol)) as client:
        with tiny_server.verifier.slowed():
            first, *later = client.stream(text, prompt_logprobs=0, n=2, max_tokens=12, ignore_eos=True)
        unscored = client.generate(text, return_prompt_tokens=True, max_tokens=0)
    assert later and all(chunk.prompt_logprobs is chunk.prompt_token_ids is None for chunk in later)
    assert first.prompt_token_ids == unscored.prompt_token_ids == prompt
    assert "".join(first.prompt_token_texts) == text and unscored.prompt_token_texts == first.prompt_token_texts
    entries = [position[token] for position, token in zip(first.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert [entry.logprob for entry in entries] == pytest.approx(expected_logprobs(tiny_oracle, prompt), abs=1e-3)
    assert b"".join(entry.token_bytes for entry in entries) == text[1:].encode()
    assert (unscored.prompt_logprobs, unscored.token_ids, unscored.finish_reason) == (None, [], "length")


def test_token_rules_and_a_salt_arrive_through_generate(tiny_server, tiny_oracle):
    body = {"text_input": TEXT, "exclude_input_in_output": True, "max_tokens": 6, "cache_salt": "mine", "priority": 0}
    body |= {"allowed_token_ids": json.dumps(tiny_oracle.encode("ab")), "bad_words": ["aa", "bb"]}
    assert tiny_server.generate("orchestrator", **body)[1]["text_output"] in ("ababab", "bababa")


def test_a_prediction_changes_no_token_and_its_tokens_are_counted(tiny_server, tiny_oracle):
    expected = tiny_oracle.greedy(tiny_oracle.encode(TEXT), 60)
    with Client(tiny_server.grpc) as client:
        answer = client.generate(TEXT, prediction=expected[:30], temperature=0, max_tokens=60, ignore_eos=True)
    assert answer.token_ids == expected and 10 < answer.accepted_tokens <= min(30, answer.draft_tokens)
