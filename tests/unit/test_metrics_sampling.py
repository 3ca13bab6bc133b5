"""Tests the thinning of histograms that are observed for every token."""

import random
from collections import Counter

from minedraft.engine.metrics import definitions as names


def test_few_observations_are_all_kept_and_many_are_sampled_uniformly():
    random.seed(0)
    metrics, taken = names.Metrics(), Counter()
    metrics.observe(names.INTER_TOKEN, 0.5, 3)
    assert metrics.take_observations() == [(names.INTER_TOKEN, 0.5)] * 3
    for _ in range(50):
        metrics.observe(names.INTER_TOKEN, 0.01, 900)
        metrics.observe(names.INTER_TOKEN, 0.5, 100)
        metrics.observe(names.LATENCY, 2.0, 300)
        taken.update(metrics.take_observations())
    assert taken[names.LATENCY, 2.0] == 50 * 300
    assert taken[names.INTER_TOKEN, 0.01] + taken[names.INTER_TOKEN, 0.5] == 50 * names.MAX_SAMPLES
    assert 0.08 < taken[names.INTER_TOKEN, 0.5] / (50 * names.MAX_SAMPLES) < 0.12
