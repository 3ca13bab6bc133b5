"""HTTP requests to a server, and its Prometheus metrics."""

import json
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from minedraft.engine.metrics.definitions import Family
from minedraft.errors import MineDraftError

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_url(url: str, body: Any = None, timeout: float = 120, headers: Mapping[str, str] | None = None) -> str:
    """GETs `url`, or POSTs `body` to it as JSON. Ignores any proxy that the environment sets."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        with _NO_PROXY.open(request, timeout=timeout) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        with error:
            raise MineDraftError(error.read().decode(errors="replace") or str(error)) from None


class Scrape:
    """The values on a Prometheus metrics page.

    It parses only what is asked for, because `serve` reads two values twice a second on the workers' cores.
    """

    def __init__(self, text: str) -> None:
        # Given a "# TYPE" line, the parser would append "_total" to the names of Triton's own counters.
        self._lines = [line for line in text.split("\n") if not line.startswith("#")]

    @cached_property
    def series(self) -> defaultdict[str, list[tuple[dict[str, str], float]]]:
        """The labels and value of every sample, by the name that it has on the page."""
        series = defaultdict(list)
        for sample in _parse(self._lines):
            series[sample.name].append((sample.labels, sample.value))
        return series

    def get(self, family: Family, label: str | None = None) -> float:
        """The family's value where its label equals `label`, or by default the sum over all of its labels."""
        return sum(
            sample.value
            for sample in _parse(line for line in self._lines if line.startswith(family.name))
            if sample.name == family.name and label in (None, sample.labels.get(family.label))
        )


def _parse(lines: Iterable[str]) -> list[Sample]:
    return [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
