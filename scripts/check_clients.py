#!/usr/bin/env python3
"""Check that two SDKs and two agent libraries finish a tool loop through the gateway, with their default settings.

The libraries are not among this project's dependencies, so give them an environment of their own:

    python3 -m venv /tmp/clients && /tmp/clients/bin/pip install 'pydantic-ai-slim[openai,anthropic]' openai-agents
    minedraft serve MODEL --served-model-name local &
    /tmp/clients/bin/python scripts/check_clients.py http://127.0.0.1:8000/v1

The model must be able to call a tool. The libraries sample, so a small model may need more than one try. Its name must
have no slash, because openai-agents takes what comes before one for a provider.
"""

import argparse
import asyncio
import json
import os
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

QUESTION = "What is the temperature in Paris? Use the get_temperature function."
TEMPERATURE = "37"
MAX_TURNS = 4

calls: list[str] = []


def get_temperature(city: str) -> str:
    """Returns the current temperature in a city."""
    calls.append(city)
    return f"It is {TEMPERATURE} degrees in {city}."


TOOL = {"name": get_temperature.__name__, "description": get_temperature.__doc__}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def run_tool(arguments: dict[str, Any]) -> str:
    return get_temperature(arguments["city"]) if "city" in arguments else "The argument `city` is missing."


async def with_responses(model: str, stream: bool) -> str:
    from openai import AsyncOpenAI

    async with AsyncOpenAI() as client:
        turn: dict[str, Any] = {"input": QUESTION}
        for _ in range(MAX_TURNS):
            request = {"model": model, "tools": [{"type": "function", "parameters": SCHEMA, **TOOL}], **turn}
            if stream:
                async with client.responses.stream(**request) as events:
                    response = await events.get_final_response()
            else:
                response = await client.responses.create(**request)
            results = [
                {
                    "type": "function_call_output",
                    "call_id": item.call_id,
                    "output": run_tool(json.loads(item.arguments)),
                }
                for item in response.output
                if item.type == "function_call"
            ]
            if not results:
                break
            turn = {"input": results, "previous_response_id": response.id}
    return str(response.output_text)


async def with_anthropic(model: str, stream: bool) -> str:
    from anthropic import AsyncAnthropic

    messages: list[dict[str, Any]] = [{"role": "user", "content": QUESTION}]
    tools = [{"input_schema": SCHEMA, **TOOL}]
    request: dict[str, Any] = {"model": model, "max_tokens": 1024, "messages": messages, "tools": tools}
    async with AsyncAnthropic() as client:
        for _ in range(MAX_TURNS):
            if stream:
                async with client.messages.stream(**request) as events:
                    message = await events.get_final_message()
            else:
                message = await client.messages.create(**request)
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": run_tool(block.input)}
                for block in message.content
                if block.type == "tool_use"
            ]
            if not results:
                break
            messages += {"role": "assistant", "content": message.content}, {"role": "user", "content": results}
    return "".join(block.text for block in message.content if block.type == "text")


async def with_pydantic_ai(provider: str, model: str, stream: bool) -> str:
    from pydantic_ai import Agent

    async def read_events(_: Any, events: Any) -> None:
        async for _ in events:
            pass

    agent = Agent(f"{provider}:{model}", tools=[get_temperature])
    return str((await agent.run(QUESTION, event_stream_handler=read_events if stream else None)).output)


async def with_openai_agents(model: str, stream: bool) -> str:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="assistant", model=model, tools=[function_tool(get_temperature)])
    if not stream:
        return str((await Runner.run(agent, QUESTION)).final_output)
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return str(result.final_output)


CHECKS: dict[str, Callable[[str, bool], Awaitable[str]]] = {
    "openai, Responses": with_responses,
    "anthropic": with_anthropic,
    "pydantic-ai, Responses": partial(with_pydantic_ai, "openai"),
    "pydantic-ai, Anthropic": partial(with_pydantic_ai, "anthropic"),
    "openai-agents": with_openai_agents,
}


async def check_all(pattern: str, tries: int) -> bool:
    """An exception from a library ends the run. Only an answer that ignores the tool is tried again."""
    from openai import AsyncOpenAI

    async with AsyncOpenAI() as client:
        model = (await client.models.list()).data[0].id
    passed = True
    for name in (name for name in CHECKS if re.search(pattern, name)):
        for stream in (False, True):
            for number in range(1, tries + 1):
                calls.clear()
                answer = await CHECKS[name](model, stream)
                finished = bool(calls) and TEMPERATURE in answer
                print(
                    f"{name}{', streamed' * stream}, try {number}: {'ok' if finished else 'no'}, {calls}, {answer!r}",
                    flush=True,
                )
                if finished:
                    break
            else:
                passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the gateway's base URL, which ends in /v1")
    parser.add_argument("pattern", nargs="?", default="", help=f"a regex that selects among: {'; '.join(CHECKS)}")
    parser.add_argument("--api-key", default=os.environ.get("MINEDRAFT_API_KEY") or "none")
    parser.add_argument("--tries", type=int, default=3, help="for each library (default: %(default)s)")
    arguments = parser.parse_args()
    os.environ.update(
        OPENAI_BASE_URL=arguments.url,
        OPENAI_API_KEY=arguments.api_key,
        ANTHROPIC_BASE_URL=arguments.url.rstrip("/").removesuffix("/v1"),
        ANTHROPIC_API_KEY=arguments.api_key,
        OPENAI_AGENTS_DISABLE_TRACING="1",  # or it uploads each run to OpenAI
    )
    if not asyncio.run(check_all(arguments.pattern, arguments.tries)):
        raise SystemExit("A library did not finish its tool loop.")


if __name__ == "__main__":
    main()
