import json

import pytest

from minedraft.errors import MineDraftError
from minedraft.prompt_files import read_prompts

PROMPTS = ["What is paging?", "Où est la gare\u2028de 聪?", "{curly} but not JSON"]
CLEAN = {
    "txt": "\n".join(PROMPTS) + "\n",
    "jsonl": "".join(json.dumps({"prompt": each}, ensure_ascii=False) + "\n" for each in PROMPTS),
}
SAVED = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", " \n\n\t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return [record.prompt for record in read_prompts(str(tmp_path / name))]


@pytest.mark.parametrize("suffix", CLEAN)
@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved_the_prompts_are_the_same(tmp_path, suffix, way):
    assert read(tmp_path, f"prompts.{suffix}", SAVED[way](CLEAN[suffix])) == PROMPTS
    assert read(tmp_path, "prompts", SAVED[way](CLEAN[suffix])) == PROMPTS


def test_benchmark_formats(tmp_path):
    messages = [{"role": "user", "content": "c"}]
    assert read(
        tmp_path,
        "a.jsonl",
        b'{"question_id": 1, "turns": ["a", "later"]}\n"b"\n' + json.dumps({"messages": messages}).encode(),
    ) == ["a", "b", messages]
    sharegpt = [{"id": "x", "conversations": [{"from": "gpt", "value": "hi"}, {"from": "human", "value": "a"}]}]
    assert read(tmp_path, "b.json", json.dumps(sharegpt, indent=2).encode()) == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2 is not valid UTF-8"),
        ("a.txt", b"\n\n", "has no prompts"),
        ("a.txt", b"PK\x03\x04\x00 a zip file", "not text"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"question": "a"}\n', "line 1 has no prompt"),
        ("a.jsonl", b'{"prompt": 5}\n', '"prompt" must be text'),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(MineDraftError, match=message):
        read(tmp_path, name, content)
