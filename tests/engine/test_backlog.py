"""A stream whose sender falls behind says the same, in fewer responses."""

import random

import pytest

from minedraft.engine.backlog import Backlog
from minedraft.engine.parameters import parse_parameters
from support.engines import Answer, Harness

PROMPT = [40, 41, 42, 43, 44]


def sent_late(harness, parameters, seed):
    answer, backlog, pauses, owed = Answer(), Backlog(), random.Random(seed), []

    def deliver(request, output):
        if not output.final and backlog.add(output):
            assert not owed, "two takes for one backlog"
            owed.append(request)
        if owed and (output.final or pauses.random() < 0.25):
            answer.receive(request, backlog.take(owed.pop()))
        if output.final:
            answer.receive(request, output)

    harness.engine.add(harness.intake.request("input_ids", PROMPT, parse_parameters(parameters), True, deliver))
    harness.finish()
    return answer


def summary(answer, choice):
    deltas = answer.deltas(choice)
    logprobs = [entry for delta in deltas for entry in delta.logprobs]
    text = "".join(delta.text for delta in deltas)
    return answer.ids_of(choice), text, logprobs, deltas[-1].cumulative_logprob, deltas[-1].finish_reason


@pytest.mark.parametrize("ending", [{}, {"stop": ["a", "e", "zz"]}, {"stop_token_ids": list(range(100, 106))}], ids=str)
def test_joined_outputs_equal_the_steps_own(tiny_pair, ending):
    harness, joined = Harness(*tiny_pair, k=2, enable_prefix_caching=False), 0
    for seed in range(4):
        parameters = {"temperature": 2.0, "seed": seed, "n": 3, "logprobs": 1, "max_tokens": 40, **ending}
        prompt, late = harness.generate(PROMPT, **parameters), sent_late(harness, parameters, seed)
        assert [summary(late, choice) for choice in range(3)] == [summary(prompt, choice) for choice in range(3)]
        joined += len(prompt.outputs) - len(late.outputs)
    assert joined > 10
