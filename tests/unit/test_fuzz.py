"""A short seeded run of every fuzz target. scripts/fuzz.py runs them for longer."""

import pytest

from support import fuzzing

TARGETS = fuzzing.targets()


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_gives_only_right_results_or_clear_errors(name):
    assert fuzzing.run(TARGETS[name], 400, 0) == 400
