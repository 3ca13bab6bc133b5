"""A stream whose server goes away ends with its own API's error, which the SDKs raise."""

import contextlib
import select
import socket
import threading

import anthropic
import openai
import pytest

from support.servers import gateway_for

pytestmark = pytest.mark.slow


@pytest.fixture
def cuttable(tiny_server, slow_generation):
    """A gateway's URL, and a function that cuts its connection to the server."""
    host, port = tiny_server.grpc_address.split(":")
    cut = threading.Event()

    def forward():
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            while not cut.is_set():
                for source in select.select([near, far], [], [], 0.05)[0]:
                    with contextlib.suppress(OSError):
                        (far if source is near else near).sendall(source.recv(1 << 16))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=forward, daemon=True).start()
        with gateway_for(f"grpc://127.0.0.1:{listener.getsockname()[1]}") as url:
            yield url, cut.set
        cut.set()


def test_responses(cuttable):
    url, cut = cuttable
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as sdk:
        stream = sdk.responses.create(model="tiny", input="Hi", stream=True, extra_body={"ignore_eos": True})
        cut()
        with pytest.raises(openai.APIError, match="no answer from the gRPC server") as caught:
            list(stream)
    assert caught.value.code == "unavailable"


def test_anthropic(cuttable):
    url, cut = cuttable
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8000, "stream": True}
    with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="none", max_retries=0) as sdk:
        stream = sdk.messages.create(**request, extra_body={"ignore_eos": True})
        cut()
        with pytest.raises(anthropic.APIStatusError) as caught:
            list(stream)
    assert caught.value.body["error"]["type"] == "overloaded_error"
