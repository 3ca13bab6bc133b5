"""Fuzzes files of prompts: any file gives back the prompts that were written, and a damaged one names a line."""

import csv
import io
import json
import re

from hypothesis import strategies as st

from minedraft.errors import MineDraftError
from minedraft.prompt_files import parse_prompts
from support.fuzzing import mutate_bytes

_WORDS = ("a", "Why", "é", "聪", "🦉", " ", ",", ";", "\t", "|", '"', "'", "\\", "{", "]", ":", "\u2028", "prompt", "7")
_PIECES = (
    *(each.encode() for each in (*_WORDS, "\n", "\r", "\0", "\ufeff", "\uffff", "[", "}", "null", "sep=;\n", "1e999")),
    *(b'"messages":', b'"turns":', b'"conversations":', b"messages", b"\\ud800", b"\xff\xfe", b"\xe9", b"99999"),
)
_ENCODINGS = ("utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32")


def _prompt(rng, *more):
    return "Q" + "".join(rng.choices((*_WORDS, *more), k=rng.randrange(10))) + "?"


def _text(rng, count):
    prompts = [_prompt(rng) for _ in range(count)]
    return prompts, rng.choice(["a.txt", "-"]), rng.choice(["\n", "\n\n", " \n"]).join(prompts)


def _json(rng, count):
    prompts = [_prompt(rng, "\n", "\r") for _ in range(count)]
    shapes = (
        lambda prompt: {"id": 1, "prompt": prompt, "text": "mine"},
        lambda prompt: {"turns": [prompt, "later"]},
        lambda prompt: {"conversations": [{"from": "human", "value": prompt}]},
    )
    records = [rng.choice(shapes)(prompt) for prompt in prompts]
    options = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, None, 2])}
    if rng.random() < 0.5:
        return prompts, rng.choice(["a.json", "a.txt", "-"]), json.dumps(records, **options)
    return prompts, rng.choice(["a.jsonl", "a.txt", "-"]), "\n".join(json.dumps(each, **options) for each in records)


def _table(rng, count):
    prompts = [_prompt(rng, "\n") for _ in range(count)]
    names = rng.sample(["id", "Max Tokens", "text", "messages"], rng.randrange(4))
    names.insert(column := rng.randint(0, len(names)), rng.choice(["prompt", "Prompt", " PROMPT"]))
    file, title = io.StringIO(), rng.random() < 0.3
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
    blank, padding = [""] * len(names), [""] * rng.choice([0, 0, 2])
    rows = [["Questions for March", *blank[1:]], blank] * title + [names]
    for prompt in prompts:
        row = [prompt if index == column else "5" * (name != "messages") for index, name in enumerate(names)]
        rows += [row, blank][: rng.randint(1, 2)]
    writer.writerows(row + padding for row in rows)
    return prompts, "a.csv" if title else rng.choice(["a.csv", "a.TSV", "a.txt", "-"]), file.getvalue()


def prompt_files(rng):
    prompts, name, text = rng.choice([_text, _json, _table])(rng, rng.randint(1, 4))
    content = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(_ENCODINGS))
    assert [record.prompt for record in parse_prompts(name, content)] == prompts, (name, content)
    for source in (content, *[text.encode()] * 4):
        damaged = mutate_bytes(rng, source, _PIECES)
        try:
            records = parse_prompts(name, damaged)
        except MineDraftError as error:
            assert re.match(rf"{name}(: (the JSON from )?line \d+| has no prompts)", str(error)), (error, damaged)
        else:
            assert all(isinstance(record.prompt, str | list) for record in records), damaged


TARGETS = {"prompt-files": (st.randoms(use_true_random=True), prompt_files)}
