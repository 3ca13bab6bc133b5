"""Publishes the engine's metrics on Triton's metrics port."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft.engine.metrics.definitions import CACHE_CONFIG, FAMILIES, Family, Metrics, Series

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.25


class MetricsPublisher:
    """Copies `Metrics` to Triton on its own thread, because each update is a round trip to the server."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._labels = labels
        self._series: dict[Series, Any] = {}
        self._published: dict[Series, float] = {}
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        try:
            self._families = {
                family: pb_utils.MetricFamily(
                    family.name, family.description, getattr(pb_utils.MetricFamily, family.kind.upper())
                )
                for family in FAMILIES
            }
        except pb_utils.TritonModelException as error:
            if "metrics not supported" not in str(error):
                raise
            self._families = {}
        for family in self._families:
            for value in family.values if family is not CACHE_CONFIG else ():
                self._metric(family, value)

    def start(self, metrics: Metrics, cache_config: dict[str, str], refresh: Callable[[], None]) -> None:
        """Starts publishing. `refresh` runs before each update, to record what the engine loop cannot."""
        if self._families:
            self._series[CACHE_CONFIG, ""] = self._families[CACHE_CONFIG].Metric(labels=self._labels | cache_config)
            self._series[CACHE_CONFIG, ""].set(1)
            self._thread = threading.Thread(
                target=self._run, args=(metrics, refresh), name="minedraft-metrics", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        self._series.clear()  # Triton requires metrics to be deleted before their families
        self._families.clear()

    def _run(self, metrics: Metrics, refresh: Callable[[], None]) -> None:
        order = {family: index for index, family in enumerate(FAMILIES)}
        while not self._stopping.wait(_INTERVAL_SECONDS):
            try:
                refresh()
                values = metrics.values.copy()
                for family, value in metrics.take_observations():
                    self._metric(family, "").observe(value)
                for series in sorted(values, key=lambda series: order[series[0]]):
                    metric = self._metric(*series)
                    # Gauges are incremented too, because `set` holds the GIL during its round trip.
                    if change := values[series] - self._published.get(series, 0.0):
                        metric.increment(change)
                        self._published[series] = values[series]
            except pb_utils.TritonModelException:
                logger.exception("metrics could not be published")

    def _metric(self, family: Family, value: str) -> Any:
        if (family, value) not in self._series:
            labels = self._labels | ({family.label: value} if family.label else {})
            buckets = {"buckets": list(family.buckets)} if family.buckets else {}
            self._series[family, value] = self._families[family].Metric(labels=labels, **buckets)
        return self._series[family, value]
