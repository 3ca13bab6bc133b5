"""Streaming one answer to the terminal."""

import time
from collections.abc import Sequence

from minedraft.errors import MineDraftError
from minedraft_client import Client, Completion, InvalidRequestError, Message, Parameters, Prompt


def connect(url: str, timeout: float | None) -> Client:
    try:
        return Client(url, timeout=timeout)
    except ValueError as error:
        raise MineDraftError(str(error)) from None


def conversation(system: str | None, text: str | None = None) -> list[Message]:
    return [
        {"role": role, "content": content}
        for role, content in (("system", system), ("user", text))
        if content is not None
    ]


def has_chat_template(client: Client) -> bool:
    """Asks with messages that any server refuses, so nothing is computed: only the reason tells."""
    try:
        client.generate([{}])
    except InvalidRequestError as error:
        return "needs a chat template" not in str(error)
    return True


def summary(answers: Sequence[Completion], seconds: float) -> str:
    tokens, drafts = sum(each.output_tokens for each in answers), sum(each.draft_tokens for each in answers)
    accepted = sum(each.accepted_tokens for each in answers)
    acceptance = f"acceptance {accepted / drafts:.0%} ({accepted} of {drafts} drafts)" if drafts else "no drafts"
    return f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s, {acceptance}"


def print_answer(client: Client, prompt: Prompt, parameters: Parameters) -> tuple[Completion, str]:
    """Returns the answer and a line about its speed."""
    started, chunks = time.monotonic(), []
    try:
        with client.stream(prompt, **parameters) as stream:
            for chunk in stream:
                print(chunk.text, end="", flush=True)
                chunks.append(chunk)
    finally:
        if chunks:
            print(flush=True)
    answer = Completion.join(chunks)
    cut = "; cut off by --max-tokens or the context" if answer.finish_reason == "length" else ""
    return answer, f"[{summary([answer], time.monotonic() - started)}{cut}]"
