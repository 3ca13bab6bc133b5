"""Measuring JSON without parsing it, the grammar cache, the lanes' bound and the store of responses."""

import json
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minedraft.engine.inputs import grammar_check
from minedraft.engine.inputs.limits import parse_json
from minedraft.engine.inputs.structured import Constraint
from minedraft.errors import InvalidRequestError, OverloadedError
from minedraft.gateway.apis.response_store import ResponseStore, StoredResponse
from minedraft.gateway.errors import ApiError
from minedraft.request_limits import MAX_JSON_VALUES, JsonCounter
from minedraft.serving.frontend.lanes import MAX_WAITING_BYTES, Lane, Lanes
from support import models

strings = st.text('\\",[{:é\n', max_size=6)
values = st.recursive(
    st.integers() | strings, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3)
)


def counts(value):
    """The number of values, and that of lists, objects and strings."""
    if not isinstance(value, list | dict):
        return 1, int(isinstance(value, str))
    inner = [counts(each) for each in (value.values() if isinstance(value, dict) else value)]
    keys = len(value) if isinstance(value, dict) else 0
    return 1 + max(1, sum(each[0] for each in inner)), 1 + keys + sum(each[1] for each in inner)


@given(values, st.integers(1, 9))
def test_json_is_counted_exactly_however_it_is_cut(value, size):
    text, counter = json.dumps(value).encode(), JsonCounter()
    for start in range(0, len(text), size):
        counter.feed(text[start : start + size])
    assert (counter.values, counter.objects) == counts(value)


def test_too_many_values_are_refused_before_parsing_and_punctuation_in_strings_is_not_counted():
    with pytest.raises(InvalidRequestError, match=r"^x has \d+ JSON values"):
        parse_json("[" + "1," * MAX_JSON_VALUES + "not JSON", "x")
    assert len(parse_json(json.dumps("[,{" * MAX_JSON_VALUES), "x")) == 3 * MAX_JSON_VALUES


@pytest.mark.parametrize(("regex", "problem"), [("a?" * 50_000, "too complex"), ("(", "regex")], ids=["slow", "wrong"])
def test_a_refused_grammar_is_compiled_only_once(tiny_folders, monkeypatch, regex, problem):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    compiler, constraint = (
        grammar_check.GrammarCompiler(tiny_folders[0], models.VOCAB_SIZE),
        Constraint("f", "regex", regex),
    )
    assert not compiler.try_compile(constraint, 0)
    for _ in range(3):
        with pytest.raises(InvalidRequestError, match=f"^f cannot be used: (?s:.*){problem}"):
            compiler.compile(constraint)
    assert compiler.try_compile(constraint, 0) and len(forks) == 1


def test_a_full_lane_refuses_more_and_the_other_lane_goes_on():
    lanes, release, done = Lanes(), threading.Event(), threading.Event()
    lanes.submit(Lane.SLOW, release.wait, 0)
    try:
        lanes.submit(Lane.SLOW, print, MAX_WAITING_BYTES)
        with pytest.raises(OverloadedError):
            lanes.submit(Lane.SLOW, print, 1)
        lanes.submit(Lane.QUICK, done.set, 1)
        assert done.wait(60)
    finally:
        release.set()
        lanes.stop()


def test_the_store_drops_the_least_recently_used_responses():
    stored = StoredResponse(b"x" * 1000, b"[]", [b"{}"])
    store = ResponseStore(2 * stored.num_bytes)
    for id_ in "abc":
        store.put(id_, stored)
        store.get("a")
    store.put("too large", StoredResponse(b"x" * 9000, b"", []))
    assert store.get("a") is store.get("c") is stored
    for id_ in ("b", "too large"):
        with pytest.raises(ApiError, match="is not stored"):
            store.get(id_)
