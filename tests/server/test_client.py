"""`minedraft_client`, over gRPC and HTTP, against a real server."""

import asyncio
import socket
import subprocess
import sys
import threading

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft_client import (
    AsyncClient,
    Client,
    Completion,
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
)

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
ENDLESS = {"temperature": 0, "max_tokens": 2000, "ignore_eos": True, "n": 16}
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=["grpc", "http"])
def url(request, tiny_server):
    return getattr(tiny_server, request.param)


def aborted(server):
    """How many ENDLESS requests the server has aborted."""
    return server.settled().get(names.FINISHED, "abort") / ENDLESS["n"]


def test_generate_stream_and_chat_give_the_targets_output(url, tiny_server, tiny_oracle):
    prompt = tiny_oracle.encode("héllo")
    with Client(url) as client:
        answer = client.generate("héllo", **GREEDY)
        assert (answer.token_ids, answer.text) == (tiny_oracle.greedy(prompt, 20), tiny_oracle.decode(answer.token_ids))
        assert (answer.finish_reason, answer.prompt_tokens, answer.output_tokens) == ("length", 6, 20)
        assert 0 < answer.accepted_tokens <= answer.draft_tokens
        with tiny_server.verifier.slowed():  # otherwise several steps may be sent as one chunk
            chunks = list(client.stream(prompt, **GREEDY))
        assert len(chunks) > 1 and Completion.join(chunks).choices == answer.choices
        assert client.chat(MESSAGES, **GREEDY).token_ids == tiny_oracle.greedy(tiny_oracle.chat("Hi"), 20)
        several = client.generate([7], n=3, seed=4, temperature=2, logprobs=1, logit_bias={2: 4}, max_tokens=30)
        for index, choice in enumerate(several.choices):
            tiny_oracle.check([7], choice.token_ids, index, seed=4, temperature=2, logit_bias={2: 4})
            assert all(
                position[token].logprob < 0 for position, token in zip(choice.logprobs, choice.token_ids, strict=True)
            )
        with pytest.raises(InvalidRequestError, match=r"^top_p"):
            client.generate("x", top_p=5)


def test_cancelling_and_timeouts_stop_the_generation(url, tiny_server, slow_generation):
    before = aborted(tiny_server)
    with Client(url) as client:
        with client.stream("x", **ENDLESS) as stream:
            next(stream)
        stream = client.stream("x", **ENDLESS)
        next(stream)
        threading.Timer(0.05, stream.cancel).start()
        assert not any(chunk.finished for chunk in stream)
        with pytest.raises(DeadlineExceededError):
            client.generate("x", timeout=0.3, **ENDLESS)
    assert aborted(tiny_server) - before == 3


def test_the_async_client_generates_cancels_and_times_out(url, tiny_server, tiny_oracle, slow_generation):
    async def use():
        async with AsyncClient(url) as client:
            text, chat = await asyncio.gather(client.generate("héllo", **GREEDY), client.chat(MESSAGES, **GREEDY))
            assert text.token_ids == tiny_oracle.greedy(tiny_oracle.encode("héllo"), 20)
            assert chat.token_ids == tiny_oracle.greedy(tiny_oracle.chat("Hi"), 20)
            assert "".join([chunk.text async for chunk in client.stream("héllo", **GREEDY)]) == text.text
            with pytest.raises(InvalidRequestError, match=r"^top_p"):
                await client.generate("x", top_p=5)
            async with client.stream("x", **ENDLESS) as stream:
                await anext(stream)
            with pytest.raises(DeadlineExceededError):
                await client.generate("x", timeout=0.3, **ENDLESS)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(client.generate("x", **ENDLESS), 0.3)

    before = aborted(tiny_server)
    asyncio.run(use())
    assert aborted(tiny_server) - before == 3


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_an_unreachable_server_raises_unavailable(scheme):
    async def ask(url):
        async with AsyncClient(url) as client:
            await client.generate("x")

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{unused.getsockname()[1]}"
        with Client(url) as client, pytest.raises(UnavailableError, match="no answer"):
            client.generate("x")
        with pytest.raises(UnavailableError, match="no answer"):
            asyncio.run(ask(url))


def test_importing_the_client_imports_no_torch():
    code = "import sys, minedraft_client; print(sorted({'torch', 'transformers', 'minedraft'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
