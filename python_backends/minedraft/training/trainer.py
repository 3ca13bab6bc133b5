"""From a file of prompts to saved heads. One set of the target's answers serves every method."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from tqdm import tqdm

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.heads import read_head
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.checkpoints.vocabulary import load_tokenizer, read_eos_ids
from minedraft.checkpoints.workers import Checkpoint, read_model
from minedraft.engine.chat import render_chat
from minedraft.errors import InvalidRequestError, MineDraftError
from minedraft.prompt_files import PromptRecord
from minedraft.protocol import Needs
from minedraft.runtime.loading import load_model
from minedraft.runtime.memory import release_freed_memory
from minedraft.settings import WorkerSettings
from minedraft.training.capture import Example, capture
from minedraft.training.fitting import Fitting, Lesson, commonest_ids
from minedraft.training.formats import Shape, default_taps, new_config, save_head
from minedraft.workers.verifier import VerifierWorker

_AT_ONCE = 32  # answers


def train(
    settings: WorkerSettings,
    records: list[PromptRecord],
    folders: dict[str, Path],
    options: argparse.Namespace,
    report: Callable[[str], None],
) -> None:
    """`folders` says where each method's head goes; `options` has the flags of `train-head`."""
    target = read_model(settings)
    architecture, tokenizer = target.architecture, load_tokenizer(settings.model, target.folder)
    prompts = [_encode(tokenizer, record, architecture.context - 2) for record in records]
    vocab_size = min(options.draft_vocab_size, architecture.vocab_size)
    shape = Shape(
        options.num_speculative_tokens,
        options.num_layers,
        default_taps(architecture),
        _mask_token(tokenizer, prompts),
        vocab_size,
    )
    configs = {method: new_config(method, settings.model, architecture, shape) for method in folders}
    heads = {method: read_head(method, method, configs[method], settings.model, architecture) for method in folders}
    needs = Needs(taps=max(head.needs.taps for head in heads.values()), final="all")

    examples = _answers(settings, target, prompts, needs, read_eos_ids(target.folder, tokenizer), options)
    report(f"{sum(len(each.tokens) - each.prompt_length for each in examples)} tokens in {len(examples)} answers")
    placement, stored = machine.Device.parse(settings.device), StoredTensors(settings.model, target.folder)
    lesson = Lesson(
        examples,
        stored.embeddings(),
        stored.output_head(),
        commonest_ids(examples, architecture.vocab_size, vocab_size),
        *(shape.drafts, options.epochs, options.learning_rate, options.batch_size),
        torch.device("cuda", placement.indices[0]) if placement.kind == "cuda" else torch.device("cpu"),
        options.seed,
    )
    for method, head in heads.items():
        with _progress(method, lesson.steps, "step") as bar:
            try:
                network = Fitting(head, lesson).run(_Meter(bar))
            except FloatingPointError:
                raise MineDraftError(f"Training {method} diverged. Lower --learning-rate.") from None
        save_head(folders[method], configs[method], network, getattr(torch, sizing.kv_dtype(settings, architecture)))
        report(f"wrote {folders[method]}")


def _answers(
    settings: WorkerSettings,
    target: Checkpoint,
    prompts: list[list[int]],
    needs: Needs,
    end_ids: frozenset[int],
    options: argparse.Namespace,
) -> list[Example]:
    architecture = target.architecture
    token_bytes = (
        (len(needs.taps) + 1) * architecture.hidden_size * sizing.DTYPE_BYTES[sizing.kv_dtype(settings, architecture)]
    )
    needed, available = (
        sum(len(prompt) + options.max_tokens for prompt in prompts) * token_bytes,
        machine.available_memory(),
    )
    if needed > available:
        raise MineDraftError(
            f"The target's hidden states may take {machine.gigabytes(needed)}, and {machine.gigabytes(available)} is "
            "available. Use fewer prompts, or lower --max-tokens."
        )
    length = min(architecture.context, max(map(len, prompts)) + options.max_tokens)
    blocks = min(_AT_ONCE, len(prompts)) * -(-length // settings.block_size)
    settings = replace(
        settings, max_model_len=length, num_kv_blocks=blocks, max_num_seqs=_AT_ONCE, num_speculative_tokens=0
    )
    verifier = VerifierWorker(load_model(settings, needs=needs))
    with _progress("answering", len(prompts), "prompt") as bar:
        examples = capture(
            verifier, prompts, options.max_tokens, end_ids, options.temperature, options.seed, bar.update
        )
    del verifier
    release_freed_memory()
    # An answer of one token has nothing after it to guess.
    examples = [example for example in examples if len(example.tokens) > example.prompt_length + 1]
    if not examples:
        raise MineDraftError("The target ended every answer at once, so there is nothing to learn from.")
    return examples


def _encode(tokenizer: Any, record: PromptRecord, most: int) -> list[int]:
    """Text is a user's message, if the model has a chat template."""
    prompt = record.prompt
    try:
        if isinstance(prompt, str) and not tokenizer.chat_template:
            ids: list[int] = tokenizer.encode(prompt)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = tokenizer.encode(render_chat(tokenizer, messages, {}), add_special_tokens=False)
    except InvalidRequestError as error:
        raise MineDraftError(f"The prompt at {record.place}: {error}.") from None
    if not 0 < len(ids) <= most:
        raise MineDraftError(f"The prompt at {record.place} has {len(ids)} tokens; it needs 1 to {most}.")
    return ids


def _mask_token(tokenizer: Any, prompts: list[list[int]]) -> int:
    """A special token that the data does not use, if there is one."""
    unused = (
        set(tokenizer.added_tokens_decoder) - {id_ for prompt in prompts for id_ in prompt} - {tokenizer.eos_token_id}
    )
    return int(min(unused, default=0))


def _progress(name: str, total: int, unit: str) -> "tqdm[Any]":
    return tqdm(desc=name, total=total, unit=unit, mininterval=0.5 if sys.stderr.isatty() else 30)


class _Meter:
    """Shows running means."""

    def __init__(self, bar: "tqdm[Any]") -> None:
        self._bar, self._loss, self._agreement, self._steps = bar, 0.0, 0.0, 0

    def __call__(self, loss: float, agreement: float) -> None:
        self._steps += 1
        weight = max(0.02, 1 / self._steps)
        self._loss += weight * (loss - self._loss)
        self._agreement += weight * (agreement - self._agreement)
        self._bar.set_postfix_str(f"loss {self._loss:.2f}, first draft right {self._agreement:.0%}", refresh=False)
        self._bar.update()
