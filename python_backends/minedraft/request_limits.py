"""The limits that both the gateway and the orchestrator check, and a way to measure JSON without parsing it."""

MAX_PARAMETER_BYTES = 1 << 20
MAX_MESSAGES = 16384
MAX_LOGPROBS = 20
MAX_JSON_VALUES = 1 << 17  # a parser holds the GIL, for a time that grows with their number

_SLICE_BYTES = 64 << 10  # other threads can run between slices


class JsonCounter:
    """Counts the values in JSON that arrives in parts. An empty list or object counts as two."""

    def __init__(self) -> None:
        self.values = 1
        self._quotes = self._containers = 0
        self._escape = b""  # a backslash that ended the last part

    @property
    def objects(self) -> int:
        """The number of lists, objects and strings, keys included. They cost far more to parse than numbers."""
        return self._containers + self._quotes // 2

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            text = (self._escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" * text.endswith(b"\\")
            pieces = text.split(b'"')
            outside_strings = b"".join(pieces[self._quotes % 2 :: 2])
            containers = outside_strings.count(b"[") + outside_strings.count(b"{")
            self._quotes += len(pieces) - 1
            self._containers += containers
            self.values += containers + outside_strings.count(b",")


def count_json_values(text: str | bytes) -> int:
    counter = JsonCounter()
    counter.feed(text.encode(errors="replace") if isinstance(text, str) else text)
    return counter.values
