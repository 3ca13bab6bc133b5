"""Tests that a receiver which falls behind gets the same output, in fewer pieces."""

import random

import pytest

from minedraft.engine.inputs.parameters import parse_parameters
from support.engines import Answer, Harness

PROMPT = [40, 41, 42, 43, 44]


def received_late(harness, parameters, seed):
    """Takes each announced output only some steps later."""
    answer, rng, announced = Answer(), random.Random(seed), []
    request = harness.input_processor.request(
        "input_ids", PROMPT, parse_parameters(parameters), True, lambda _, error: announced.append(error)
    )
    harness.engine.add(request)
    while not answer.ended:
        harness.step()
        assert len(announced) <= 1 + request.done, "a second output was announced before the first was taken"
        if announced and rng.random() < 0.25:
            answer.receive(request, announced.pop())
    return answer


def summary(answer, choice):
    deltas = answer.deltas(choice)
    logprobs = [entry for delta in deltas for entry in delta.logprobs]
    text = "".join(delta.text for delta in deltas)
    return answer.ids_of(choice), text, logprobs, deltas[-1].cumulative_logprob, deltas[-1].finish_reason


@pytest.mark.parametrize("ending", [{}, {"stop": ["a", "e", "zz"]}, {"stop_token_ids": list(range(100, 106))}], ids=str)
def test_late_outputs_join_to_the_same_tokens_text_and_logprobs(tiny_pair, ending):
    harness, joined = Harness(*tiny_pair, k=2, enable_prefix_caching=False), 0
    for seed in range(4):
        parameters = {"temperature": 2.0, "seed": seed, "n": 3, "logprobs": 1, "max_tokens": 40, **ending}
        prompt, late = harness.generate(PROMPT, **parameters), received_late(harness, parameters, seed)
        assert [summary(late, choice) for choice in range(3)] == [summary(prompt, choice) for choice in range(3)]
        joined += len(prompt.outputs) - len(late.outputs)
    assert joined > 10
