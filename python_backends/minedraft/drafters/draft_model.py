"""Drafting with a smaller model that shares the target's tokenizer: one pass for each draft."""

from minedraft.drafters.method import State, Step, Turn
from minedraft.runtime.model import Model


def step_with_model(model: Model, state: State, turn: Turn) -> Step:
    return Step(model.forward(turn.previous, turn.paged, None).wanted if turn.depth else state[0], ())
