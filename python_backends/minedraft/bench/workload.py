"""The prompts that a benchmark sends, and the configurations that it measures."""

import random
import re
from pathlib import Path
from typing import Any

import msgspec

from minedraft.errors import MineDraftError
from minedraft.prompt_files import read_prompts

# These prompts are model-written, in the style of chat benchmarks.
BUILT_IN_PROMPTS = str(Path(__file__).with_name("prompts.txt"))


class Case(msgspec.Struct, frozen=True):
    """One configuration to measure: a mode and k, or a peer, at a fixed concurrency or a Poisson arrival rate."""

    mode: str  # or a peer's name
    k: int = 0
    concurrency: int = 0
    request_rate: float = 0.0
    peer: bool = False

    @classmethod
    def parse(cls, text: str, default_k: int) -> "Case":
        match = re.fullmatch(r"([a-z]+)(?::(\d+))?@([1-9]\d*)", text)
        if not match:
            raise MineDraftError(
                f"'{text}' is not a case. Write MODE@REQUESTS or MODE:K@REQUESTS, such as parallel:5@4."
            )
        return cls(match[1], 0 if match[1] == "plain" else int(match[2] or default_k), int(match[3]))

    @property
    def engine(self) -> str:
        return f"{self.mode} k{'≤' if self.mode == 'auto' else '='}{self.k}" if self.k else self.mode

    @property
    def load(self) -> str:
        return f"{self.request_rate:g}/s" if self.request_rate else str(self.concurrency)


class Workload(msgspec.Struct, frozen=True):
    """The requests that every case gets. Its fields are the flags of `minedraft bench`."""

    dataset: str
    output_tokens: int
    temperature: float
    num_prompts: int | None  # None: twice a case's concurrency
    min_prompt_tokens: int
    max_prompt_tokens: int | None
    seed: int

    def count(self, case: Case) -> int:
        """The number of requests in one run of a case."""
        return self.num_prompts or (max(4, 2 * case.concurrency) if case.concurrency else 32)


class Prompt(msgspec.Struct, frozen=True):
    content: str | list[dict[str, Any]]  # messages, if the model has a chat template
    tokens: int


def load_prompts(workload: Workload, tokenizer: Any, count: int, context: int) -> list[Prompt]:
    """Returns `count` prompts within the length limits, in a seeded order. They repeat if the dataset has too few."""
    records = read_prompts(BUILT_IN_PROMPTS if workload.dataset == "built-in" else workload.dataset)
    random.Random(workload.seed).shuffle(records)
    longest = min(workload.max_prompt_tokens or context, context - workload.output_tokens)
    prompts: list[Prompt] = []
    for record in filter(lambda record: record.prompt, records):
        try:
            prompt = tokenize_prompt(record.prompt, tokenizer)
        except Exception as error:  # a chat template may raise anything
            raise MineDraftError(f"{workload.dataset}: {record.place} cannot be tokenized: {error}") from None
        if workload.min_prompt_tokens <= prompt.tokens <= longest:
            prompts.append(prompt)
        if len(prompts) == count:
            break
    if not prompts:
        raise MineDraftError(f"{workload.dataset} has no prompt of {workload.min_prompt_tokens} to {longest} tokens.")
    return [prompts[index % len(prompts)] for index in range(count)]


def tokenize_prompt(content: str | list[dict[str, Any]], tokenizer: Any) -> Prompt:
    """Counts the tokens of a prompt, and makes it a conversation if the model has a chat template."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return Prompt(messages, len(tokens))
    if not isinstance(content, str):
        raise ValueError("it has messages, and the model has no chat template.")
    return Prompt(content, len(tokenizer.encode(content)))
