"""Measure a quantised model's KL divergence from the original, on a text."""

import argparse
import json
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from minedraft import machine
from minedraft.cli.common import positive_int, report
from minedraft.cli.deployment import flags_set
from minedraft.errors import MineDraftError
from minedraft.settings import DEFAULT_MODEL, QuantizationName, WorkerSettings, parse_settings

_MIN_TOKENS = 4
_CHARACTERS_PER_TOKEN = 32  # more than any ordinary text has; it bounds how much of a large file is read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", type=Path, metavar="FILE", help="a UTF-8 text like the ones that you will serve")
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face id or a folder (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit")
    add("--quantization", "-q", choices=get_args(QuantizationName), required=True, help="the precision to measure")
    add(
        "--context",
        type=positive_int,
        default=512,
        metavar="N",
        help="tokens in a window, of which the second half is scored (default: %(default)s)",
    )
    add(
        "--max-tokens",
        type=positive_int,
        default=16384,
        metavar="N",
        help="the most tokens of the text to use (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    if min(arguments.context, arguments.max_tokens) < _MIN_TOKENS:
        raise MineDraftError(f"--context and --max-tokens must be at least {_MIN_TOKENS}.")
    text = _read_text(arguments.text, arguments.max_tokens * _CHARACTERS_PER_TOKEN)
    settings = parse_settings(WorkerSettings, flags_set(vars(arguments), ("model", "revision", "quantization")))

    import torch

    from minedraft.checkpoints.vocabulary import load_tokenizer
    from minedraft.checkpoints.workers import read_model
    from minedraft.runtime.loader import load_model
    from minedraft.runtime.quality import Comparison, compare

    checkpoint = read_model(settings, weights=False)
    if arguments.context > checkpoint.architecture.context:
        raise MineDraftError(f"--context is beyond the model's {checkpoint.architecture.context} positions.")
    windows = _windows(load_tokenizer(settings.model, checkpoint.folder), text, arguments.context, arguments.max_tokens)
    if len(windows[0]) < _MIN_TOKENS:
        raise MineDraftError(f"'{arguments.text}' is too short: it must have at least {_MIN_TOKENS} tokens.")
    length = len(windows[0])
    settings = replace(settings, max_model_len=length, num_kv_blocks=-(-length // settings.block_size))
    torch.set_num_threads(machine.thread_count(machine.allowed_cores()))
    report(f"loading {settings.model} in {settings.quantization}, and as it is")
    quantized, original = load_model(settings), load_model(replace(settings, quantization=None))
    torch.set_num_threads(quantized.info.torch_threads)
    comparison = Comparison()
    for number, window in enumerate(windows, 1):
        compare(original, quantized, window, comparison)
        report(f"window {number} of {len(windows)}: mean KL divergence {comparison.divergence / comparison.tokens:.5f}")
    summary = comparison.summary()
    print(json.dumps(summary) if arguments.json else _table(summary))


def _read_text(path: Path, max_characters: int) -> str:
    try:
        with path.open(encoding="utf-8") as file:
            return file.read(max_characters)
    except OSError as error:
        raise MineDraftError(f"Cannot read '{path}': {error.strerror}.") from None
    except UnicodeDecodeError:
        raise MineDraftError(f"'{path}' is not UTF-8 text.") from None


def _windows(tokenizer: Any, text: str, context: int, max_tokens: int) -> list[list[int]]:
    """Cuts the text into whole windows, or one short one. If the tokenizer adds a BOS token, each starts with it."""
    tokens = tokenizer.encode(text, split_special_tokens=True, verbose=False)[:max_tokens]
    start = tokens[:1] if tokens[:1] == [tokenizer.bos_token_id] else []
    firsts = range(0, max(1, len(tokens) - context + 1), context)
    return [start + tokens[first + len(start) : first + context] for first in firsts]


def _table(summary: dict[str, float]) -> str:
    return (
        f"Tokens scored        {summary['tokens']}\n"
        f"Mean KL divergence   {summary['mean_kl_divergence']:.5f} +/- {summary['kl_standard_error']:.5f}\n"
        f"Same top token       {summary['top_token_agreement']:.1%}\n"
        f"Perplexity           {summary['quantized_perplexity']:.3f}, against {summary['original_perplexity']:.3f}"
    )
