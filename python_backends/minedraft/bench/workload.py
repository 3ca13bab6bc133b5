"""What a benchmark sends, and to which configurations."""

import random
import re
from pathlib import Path
from typing import Any

import msgspec

from minedraft.errors import MineDraftError
from minedraft.prompt_files import read_prompts

# Model-written, in the style of chat benchmarks.
BUILT_IN_PROMPTS = str(Path(__file__).with_name("prompts.txt"))


class Case(msgspec.Struct, frozen=True):
    """One of our modes with its k, or a peer; in closed loop, or with Poisson arrivals."""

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
    dataset: str
    output_tokens: int
    temperature: float
    num_prompts: int | None  # None: twice a case's concurrency
    min_prompt_tokens: int
    max_prompt_tokens: int | None
    seed: int

    def count(self, case: Case) -> int:
        return self.num_prompts or (max(4, 2 * case.concurrency) if case.concurrency else 32)


class Prompt(msgspec.Struct, frozen=True):
    content: str | list[dict[str, Any]]  # messages, if the model has a chat template
    tokens: int


def load_prompts(workload: Workload, tokenizer: Any, count: int, context: int) -> list[Prompt]:
    """`count` prompts of the wanted lengths in a seeded order, repeated if there are too few."""
    records = read_prompts(BUILT_IN_PROMPTS if workload.dataset == "built-in" else workload.dataset)
    random.Random(workload.seed).shuffle(records)
    longest = min(workload.max_prompt_tokens or context, context - workload.output_tokens)
    prompts: list[Prompt] = []
    for record in filter(lambda record: record.prompt, records):
        content = record.prompt
        if tokenizer.chat_template:
            content = [{"role": "user", "content": content}] if isinstance(content, str) else content
            tokens = len(tokenizer.apply_chat_template(content, add_generation_prompt=True, return_dict=False))
        elif isinstance(content, str):
            tokens = len(tokenizer.encode(content))
        else:
            raise MineDraftError(
                f"{workload.dataset}: {record.place} has messages, and the model has no chat template."
            )
        if workload.min_prompt_tokens <= tokens <= longest:
            prompts.append(Prompt(content, tokens))
        if len(prompts) == count:
            break
    if not prompts:
        raise MineDraftError(f"{workload.dataset} has no prompt of {workload.min_prompt_tokens} to {longest} tokens.")
    return [prompts[index % len(prompts)] for index in range(count)]
