"""Plain HTTP calls to the gateway, for what no SDK sends or shows."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """The data of a stream's events, without `[DONE]`."""
        return [json.loads(line[5:]) for line in self.body.decode().splitlines() if line.startswith("data: {")]


def call(url, path, body=None, *, method=None, headers=None):
    """Calls `path` on the host of `url`. With a body, the method is POST by default."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
