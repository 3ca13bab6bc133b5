"""Plain HTTP to a server of ours."""

import json
import re
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from minedraft.engine.metrics import Family
from minedraft.errors import MineDraftError

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_url(url: str, body: Any = None, timeout: float = 120, headers: Mapping[str, str] | None = None) -> str:
    """GET, or POST of JSON, straight to the server even where a proxy is set."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        with _DIRECT.open(request, timeout=timeout) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        with error:
            raise MineDraftError(error.read().decode(errors="replace") or str(error)) from None


class Scrape:
    """A metrics page."""

    def __init__(self, text: str) -> None:
        self.series: defaultdict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        for name, labels, value in re.findall(r"^([\w:]+)(?:\{(.*)\})? (\S+)$", text, re.MULTILINE):
            self.series[name].append((dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)))

    def get(self, family: Family, label: str | None = None) -> float:
        """One value of the family's label, or the sum of all."""
        return sum(value for labels, value in self.series[family.name] if label in (None, labels.get(family.label)))
