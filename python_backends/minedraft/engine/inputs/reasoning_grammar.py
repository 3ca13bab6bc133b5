"""Lets a block of free reasoning come before the output that a grammar constrains."""

import json
import re
from itertools import groupby

import llguidance


def after_reasoning(grammar: str, opening: str, closing: str, vocabulary: llguidance.LLTokenizer) -> str:
    """Returns an llguidance grammar for a block between the two tags, and then `grammar`.

    The block is optional. If `opening` is empty, the prompt has opened the block, so the output must close it.
    Whitespace at the end of `closing` is forced once the tag before it is complete.
    """
    tag = closing.rstrip()
    first, *rest = _terminals(tag, vocabulary) + _terminals(closing.removeprefix(tag), vocabulary)
    if first.startswith('"'):
        rules = ["thought: through_tag", f"through_tag[lazy]: ANY {first}"]
    else:  # Ordinary tokens may not spell the tag, because a parser of the text would end the block there.
        rules = [f"thought: TEXT? {first}", f"TEXT: /(?s:.+)/ & ~(ANY {_quoted(tag)} ANY)"]
    block = " ".join([*_terminals(opening, vocabulary), "thought", *rest])
    lark = "\n".join([f"start: ({block}){'?' * bool(opening)} @answer", *rules, "ANY: /(?s:.*)/"])
    answer, *others = json.loads(grammar)["grammars"] if re.match(r"\s*\{", grammar) else [{"lark_grammar": grammar}]
    return json.dumps({"grammars": [{"lark_grammar": lark}, answer | {"name": "answer"}, *others]})


def _terminals(text: str, vocabulary: llguidance.LLTokenizer) -> list[str]:
    """Writes `text` in Lark. A string never matches a special token, so those are given by id."""
    terminals: list[str] = []
    for special, run in groupby(vocabulary.tokenize_str(text, parse_special=True), vocabulary.is_special_token):
        ids = list(run)
        terminals += [f"<[{id_}]>" for id_ in ids] if special else [_quoted(vocabulary.decode_str(ids))]
    return terminals


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
