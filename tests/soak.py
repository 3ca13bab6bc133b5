#!/usr/bin/env python3
"""Send mixed requests at ten times --max-num-seqs to a tiny model, and check every answer, the pools and memory."""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import psutil

from minedraft.engine.metrics import definitions as names
from minedraft_client import AsyncClient, Completion
from support import models
from support.commands import Serve
from support.oracle import Oracle
from support.servers import eventually

MAX_NUM_SEQS = 8
# The pool holds one full context, so sequences are preempted all the time.
FLAGS = (
    *("--dtype", "float32", "--mode", "parallel", "-k", 3, "--openai-port", 0, "--served-model-name", "tiny"),
    *("--max-num-seqs", MAX_NUM_SEQS, "--max-model-len", 512, "--num-kv-blocks", 32, "--max-queued-requests", 160),
)
# The kinds of request and their relative frequencies. Each is a method of `Soak`.
KINDS = {"grpc": 6, "http": 3, "oneshot": 2, "openai": 3, "stalled": 1, "cancelled": 2, "disconnected": 2, "invalid": 1}
_TIMEOUT_SECONDS = 120


@dataclass
class Case:
    prompt: list
    parameters: dict
    reference: Completion


def make_cases(client, oracle, count):
    """Makes `count` requests. Each reference is the idle server's answer, checked against transformers."""
    rng, cases = random.Random(0), []
    shared = rng.choices(range(4, models.VOCAB_SIZE), k=48)
    for seed in range(count):
        suffix = rng.choices(range(4, models.VOCAB_SIZE), k=rng.choice([1, 8, 30, 60, 150]))
        prompt = shared * rng.randrange(2) + suffix
        sampling = rng.choice(
            [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1.2, "repetition_penalty": 1.3}]
        ) | {"seed": seed}
        extra = rng.choice([{}, {}, {}, {"n": 2}, {"logprobs": 2}, {"stop": ["a", "th"]}])
        if constrained := seed % 10 == 0:
            extra = {"structured_outputs": {"regex": "[a-m]{3,9}-[0-9]{2}"}}
        parameters = sampling | extra | {"max_tokens": rng.choice([1, 6, 12, 24, 40])}
        cases.append(Case(prompt, parameters, client.generate(prompt, **parameters)))
        for index, choice in enumerate([] if constrained else cases[-1].reference.choices):
            oracle.check(prompt, choice.token_ids, index, **sampling)
    return cases


class Soak:
    def __init__(self, served, cases):
        self.served, self.cases, self.kinds = served, cases, Counter()
        self.memory = []  # (resident bytes, /dev/shm bytes) after each quarter of the requests; the first is warm-up

    async def run(self, count):
        rng, served = random.Random(1), self.served
        plan = enumerate(rng.choices(list(KINDS), list(KINDS.values()), k=count), 1)
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            AsyncClient(served.grpc, api_key=served.api_key) as self.grpc_client,
            AsyncClient(served.http, api_key=served.api_key) as self.http_client,
            aiohttp.ClientSession(headers=served.headers, connector=connector) as self.session,
        ):

            async def user():
                for number, kind in plan:
                    await asyncio.wait_for(getattr(self, kind)(rng.choice(self.cases)), _TIMEOUT_SECONDS)
                    self.kinds[kind] += 1
                    if number % round(count / 4) == 0:
                        self.sample_memory()

            await asyncio.gather(*(user() for _ in range(10 * MAX_NUM_SEQS)))

    def sample_memory(self):
        processes = [psutil.Process(self.served.process.pid), *self.served.descendants()]
        resident = sum(process.memory_info().rss for process in processes)
        self.memory.append((resident, sum(region.stat().st_size for region in self.served.regions())))

    async def grpc(self, case):
        assert (await self.grpc_client.generate(case.prompt, **case.parameters)).choices == case.reference.choices

    async def http(self, case):
        assert (await self.http_client.generate(case.prompt, **case.parameters)).choices == case.reference.choices

    async def stalled(self, case):
        async with self.grpc_client.stream(case.prompt, **case.parameters) as stream:
            first = await anext(stream)
            await asyncio.sleep(2)
            assert Completion.join([first, *[chunk async for chunk in stream]]).choices == case.reference.choices

    async def cancelled(self, case, client=None):
        stream = (client or self.grpc_client).stream(case.prompt, **case.parameters | {"max_tokens": 60})
        async with stream:
            if case.parameters["seed"] % 2:
                await anext(stream)
            else:  # most likely still in the queue
                waiting = asyncio.ensure_future(anext(stream))
                await asyncio.wait([waiting], timeout=0.05)
                waiting.cancel()
                await asyncio.wait([waiting])

    async def disconnected(self, case):
        await self.cancelled(case, self.http_client)

    async def oneshot(self, case, status=200, **changes):
        body = {"input_ids": case.prompt, "return_token_ids": True}
        body["sampling_parameters"] = json.dumps(case.parameters | changes)
        async with self.session.post(f"{self.served.http}/v2/models/oneshot/generate", json=body) as response:
            assert response.status == status, await response.text()
            ids = (await response.json()).get("token_ids", [])
        expected = [choice.token_ids for choice in case.reference.choices] * (status == 200)
        assert [json.loads(each) for each in ([ids] if isinstance(ids, str) else ids)] == expected

    async def invalid(self, case):
        await self.oneshot(case, 400, top_p=7)

    async def openai(self, case):
        async with self.session.post(
            f"{self.served.openai}/completions", json={"prompt": case.prompt, **case.parameters}
        ) as response:
            assert response.status == 200, await response.text()
            answer = await response.json()
        assert [(each["text"], each["finish_reason"]) for each in answer["choices"]] == [
            (each.text, each.finish_reason) for each in case.reference.choices
        ]


def soak(served, oracle, count):
    """Sends `count` requests and returns a summary. Raises at the first wrong answer or leak."""
    with served.client() as client:
        run = Soak(served, make_cases(client, oracle, min(400, count // 10)))
    before, started = served.scrape(), time.monotonic()
    asyncio.run(run.run(count))
    seconds = time.monotonic() - started
    busy = (names.RUNNING, names.WAITING, names.BLOCKS_USED)
    time.sleep(0.5)  # metrics are published four times a second
    eventually(lambda: not any(map(served.scrape().get, busy)))
    after = served.scrape()

    def increase(family, label=None):
        return round(after.get(family, label) - before.get(family, label))

    assert sum(run.kinds.values()) == count and run.kinds.keys() == KINDS.keys()
    assert increase(names.PREEMPTIONS) and increase(names.FINISHED, "abort") and increase(names.ACCEPTED)
    assert not (increase(names.ERRORS) or increase(names.TIMEOUTS) or increase(names.RELOADS))
    (resident, shared), (last_resident, last_shared) = run.memory[0], run.memory[-1]
    assert last_resident < 1.03 * resident and last_shared <= shared + (2 << 20), run.memory
    return {
        "seconds": round(seconds),
        "requests": dict(run.kinds),
        "output tokens": increase(names.GENERATION_TOKENS),
        "preemptions": increase(names.PREEMPTIONS),
        "aborted choices": increase(names.FINISHED, "abort"),
        "blocks in use at the end": after.get(names.BLOCKS_USED),
        "resident MB, by quarter": [round(each / 1e6) for each, _ in run.memory],
        "/dev/shm MB, by quarter": [round(each / 1e6, 1) for _, each in run.memory],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as folder:
        target = models.tiny_model(models.tiny_config())
        folders = models.save(target, f"{folder}/target"), models.save(models.blurred(target), f"{folder}/drafter")
        with Serve(folder, "--model", folders[0], "--draft-model", folders[1], *FLAGS) as server:
            print(json.dumps(soak(server, Oracle(folders[0]), requests), indent=2))
