"""`minedraft train-head`: generates the target's answers to the prompts once, then trains and saves each head."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from tqdm import tqdm

from minedraft import machine
from minedraft.checkpoints import sizing
from minedraft.checkpoints.head_formats import read_head
from minedraft.checkpoints.tensors import StoredTensors
from minedraft.checkpoints.vocabulary import load_tokenizer, read_eos_ids
from minedraft.checkpoints.workers import Checkpoint, read_model
from minedraft.engine.inputs.chat import render_chat
from minedraft.errors import InvalidRequestError, MineDraftError
from minedraft.prompt_files import PromptRecord
from minedraft.protocol import HiddenStateSpec
from minedraft.runtime.loader import load_model
from minedraft.runtime.memory import release_freed_memory
from minedraft.settings import WorkerSettings
from minedraft.training.capture import Example, capture
from minedraft.training.fitting import HeadTrainer, TrainingConfig, most_frequent_ids
from minedraft.training.formats import HeadOptions, default_aux_layers, new_config, save_head
from minedraft.workers.verifier import VerifierWorker

_MAX_NUM_SEQS = 32  # answers generated at once


def train(
    settings: WorkerSettings,
    records: list[PromptRecord],
    folders: dict[str, Path],
    options: argparse.Namespace,
    report: Callable[[str], None],
) -> None:
    """Trains a head for each method in `folders` and saves it there. `options` has the flags of `train-head`."""
    target = read_model(settings)
    architecture, tokenizer = target.architecture, load_tokenizer(settings.model, target.folder)
    prompts = [_encode(tokenizer, record, architecture.context - 2) for record in records]
    vocab_size = min(options.draft_vocab_size, architecture.vocab_size)
    head_options = HeadOptions(
        options.num_speculative_tokens,
        options.num_layers,
        default_aux_layers(architecture),
        _mask_token(tokenizer, prompts),
        vocab_size,
    )
    configs = {method: new_config(method, settings.model, architecture, head_options) for method in folders}
    heads = {method: read_head(method, method, configs[method], settings.model, architecture) for method in folders}
    hidden_state_spec = HiddenStateSpec(
        aux_layers=max(head.hidden_state_spec.aux_layers for head in heads.values()), final="all"
    )

    examples = _generate_examples(
        settings, target, prompts, hidden_state_spec, read_eos_ids(target.folder, tokenizer), options
    )
    report(f"{sum(len(each.tokens) - each.prompt_length for each in examples)} tokens in {len(examples)} answers")
    placement, stored = machine.Device.parse(settings.device), StoredTensors(settings.model, target.folder)
    config = TrainingConfig(
        examples,
        stored.embeddings(),
        stored.output_head(),
        most_frequent_ids(examples, architecture.vocab_size, vocab_size),
        head_options.drafts,
        options.epochs,
        options.learning_rate,
        options.batch_size,
        torch.device("cuda", placement.indices[0]) if placement.kind == "cuda" else torch.device("cpu"),
        options.seed,
    )
    for method, head in heads.items():
        with _progress(method, config.steps, "step") as bar:
            try:
                model = HeadTrainer(head, config).run(_ProgressMeter(bar))
            except FloatingPointError:
                raise MineDraftError(f"Training {method} diverged. Lower --learning-rate.") from None
        try:
            save_head(folders[method], configs[method], model, getattr(torch, sizing.kv_dtype(settings, architecture)))
        except (OSError, SafetensorError) as error:
            raise MineDraftError(f"Cannot write '{folders[method]}': {error}.") from None
        report(f"wrote {folders[method]}")


def _generate_examples(
    settings: WorkerSettings,
    target: Checkpoint,
    prompts: list[list[int]],
    hidden_state_spec: HiddenStateSpec,
    end_ids: frozenset[int],
    options: argparse.Namespace,
) -> list[Example]:
    """Loads the target, generates an answer to each prompt with its hidden states, and frees the target."""
    architecture = target.architecture
    token_bytes = (
        (len(hidden_state_spec.aux_layers) + 1)
        * architecture.hidden_size
        * sizing.DTYPE_BYTES[sizing.kv_dtype(settings, architecture)]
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
    blocks = min(_MAX_NUM_SEQS, len(prompts)) * -(-length // settings.block_size)
    settings = replace(
        settings, max_model_len=length, num_kv_blocks=blocks, max_num_seqs=_MAX_NUM_SEQS, num_speculative_tokens=0
    )
    verifier = VerifierWorker(load_model(settings, hidden_state_spec=hidden_state_spec))
    with _progress("answering", len(prompts), "prompt") as bar:
        examples = capture(
            verifier, prompts, options.max_tokens, end_ids, options.temperature, options.seed, bar.update
        )
    del verifier
    release_freed_memory()
    # An answer of one token has no next token to train on.
    examples = [example for example in examples if len(example.tokens) > example.prompt_length + 1]
    if not examples:
        raise MineDraftError("The target ended every answer at once, so there is nothing to learn from.")
    return examples


def _encode(tokenizer: Any, record: PromptRecord, max_tokens: int) -> list[int]:
    """Tokenizes a prompt. Plain text becomes a user message if the model has a chat template."""
    prompt = record.prompt
    try:
        if isinstance(prompt, str) and not tokenizer.chat_template:
            ids: list[int] = tokenizer.encode(prompt)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = tokenizer.encode(render_chat(tokenizer, messages, {}), add_special_tokens=False)
    except TypeError:  # from the tokenizer, for half of a surrogate pair
        raise MineDraftError(f"The prompt at {record.place} is not valid Unicode text.") from None
    except InvalidRequestError as error:
        raise MineDraftError(f"The prompt at {record.place}: {error}.") from None
    if not 0 < len(ids) <= max_tokens:
        raise MineDraftError(f"The prompt at {record.place} has {len(ids)} tokens; it needs 1 to {max_tokens}.")
    return ids


def _mask_token(tokenizer: Any, prompts: list[list[int]]) -> int:
    """Returns a special token that the prompts do not use, or 0 if there is none."""
    unused = (
        set(tokenizer.added_tokens_decoder) - {id_ for prompt in prompts for id_ in prompt} - {tokenizer.eos_token_id}
    )
    return int(min(unused, default=0))


def _progress(name: str, total: int, unit: str) -> "tqdm[Any]":
    return tqdm(desc=name, total=total, unit=unit, mininterval=0.5 if sys.stderr.isatty() else 30)


class _ProgressMeter:
    """Shows moving averages of the loss and the accuracy in a progress bar."""

    def __init__(self, bar: "tqdm[Any]") -> None:
        self._bar, self._loss, self._agreement, self._steps = bar, 0.0, 0.0, 0

    def __call__(self, loss: float, agreement: float) -> None:
        self._steps += 1
        weight = max(0.02, 1 / self._steps)
        self._loss += weight * (loss - self._loss)
        self._agreement += weight * (agreement - self._agreement)
        self._bar.set_postfix_str(f"loss {self._loss:.2f}, first draft right {self._agreement:.0%}", refresh=False)
        self._bar.update()
