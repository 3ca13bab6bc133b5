"""Reading files of prompts."""

import json

import pytest

from minedraft.errors import MineDraftError
from minedraft.prompt_files import read_prompts

PROMPTS = ["What is paging?", "Où est la gare\u2028de 聪?", "{curly} but not JSON"]
TEXTS = {
    "txt": "\n".join(PROMPTS) + "\n",
    "jsonl": "".join(json.dumps({"prompt": each}, ensure_ascii=False) + "\n" for each in PROMPTS),
    "csv": "id,prompt\n" + "".join(f"1,{each}\n" for each in PROMPTS),
}
ENCODERS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", " \n\n\t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return [record.prompt for record in read_prompts(str(tmp_path / name))]


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_encoding_and_line_endings_do_not_change_the_prompts(tmp_path, suffix, encoder):
    assert read(tmp_path, f"prompts.{suffix}", ENCODERS[encoder](TEXTS[suffix])) == PROMPTS
    assert read(tmp_path, "prompts", ENCODERS[encoder](TEXTS[suffix])) == PROMPTS


def test_spec_bench_sharegpt_and_message_records_are_read(tmp_path):
    messages = [{"role": "user", "content": "c"}]
    assert read(
        tmp_path,
        "a.jsonl",
        b'{"question_id": 1, "turns": ["a", "later"]}\n"b"\n' + json.dumps({"messages": messages}).encode(),
    ) == ["a", "b", messages]
    sharegpt = [{"id": "x", "conversations": [{"from": "gpt", "value": "hi"}, {"from": "human", "value": "a"}]}]
    assert read(tmp_path, "b.json", json.dumps(sharegpt, indent=2).encode()) == ["a"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,prompt\r\n1,"Say ""hi"", twice"\r\n2,"one\ntwo; three"\r\n'),
        ("A.CSV", 'sep=;\nPrompt ;id;;\n"Say ""hi"", twice";1;;\n;;;\n"one\r\ntwo; three";2;;\n'),
        ("a.txt", 'id\tprompt\n1\t"Say ""hi"", twice"\n2\t"one\ntwo; three"\n'),
        ("a.csv", 'March, final\n\n"id", "prompt"\n1, "Say ""hi"", twice"\nid,prompt\n2,"one\ntwo; three"'),
        ("a.csv", 'prompt\nSay "hi", twice\n"one\ntwo; three"\n'),
    ],
)
def test_csv_is_read_as_spreadsheets_save_it(tmp_path, name, content):
    assert read(tmp_path, name, content.encode()) == ['Say "hi", twice', "one\ntwo; three"]


@pytest.mark.parametrize("title", ["", "Questions;\n", "prompt, set 3;\n"])
def test_a_line_inside_a_quoted_cell_is_not_taken_for_the_header(tmp_path, title):
    prompt = "Complete this table:\nid,prompt,answer,score\n1,Why?"
    assert read(tmp_path, "a.csv", f'{title}id;prompt;set\n1;"{prompt}";3\n'.encode()) == [prompt]


def test_a_rows_other_cells_and_its_line_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text(f',prompt,Max Tokens\n0,"a\nb",5\n1,{"c" * 200_000},\n')
    assert [(record.place, len(record.prompt), record.fields) for record in read_prompts(str(tmp_path / "a.csv"))] == [
        ("line 2", 3, {"column_1": "0", "max_tokens": "5"}),
        ("line 4", 200_000, {"column_1": "1", "max_tokens": ""}),
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_lines_that_only_look_like_a_header_or_json_are_prompts(tmp_path, name):
    lines = ["Rewrite this prompt for a child.", "text", "[1] Explain."]
    assert read(tmp_path, name, "\n".join(lines).encode()) == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2 is not valid UTF-8"),
        ("a.txt", b"\n\n", "has no prompts"),
        ("a.txt", b"PK\x03\x04\x00 a zip file", "not text"),
        ("a.xlsx", b"PK\x03\x04\x00", "Save its prompts as CSV UTF-8"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "b"},\n]\n', "line 3 is not valid JSON .a comma after the last"),
        ("a.json", b'[\n\n {"prompt": "a"},\n {"prompt": b}\n]', "line 4 is not valid JSON .*column 13"),
        ("a.json", b'[\n{"prompt": "a"},\n{"question": "b"}\n]', r"line 3 \(entry 2\) has no prompt"),
        ("a.json", b'{\n"id": 1,\n"prompt": "a",\n}', "line 3 is not valid JSON"),
        ("a.json", b"[" * 5000, "nested too deeply"),
        ("a.jsonl", b'{"prompt": "a"\n{"prompt": "b"}\n', "line 1 is not valid JSON .it ends too early"),
        ("a.csv", "id;prompt\r1;a\r2;café".encode("cp1252"), "line 3 is not valid UTF-8 .*CSV UTF-8"),
        ("a.csv", b"id,question,kind\n1,Why?,text\n", 'line 1 .id,question,kind. names no column "prompt"'),
        ("a.csv", b"question\nWhy?\n", 'names no column "prompt"'),
        ("a.csv", b'id,prompt\n1,"a\nb"\n2,Hello, world\n', "line 4 has 3 cells, and the header has 2"),
        ("a.csv", b"prompt,id\nfirst line\nsecond line,1\n", "line 2 has 1 cells"),
        ("a.csv", b'id,prompt\n1,"open\n2,b\n', "line 2 has a quoted cell that is not closed"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns of the same name"),
        ("a.csv", b"id,prompt\n,\n", "has no prompts"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"question": "a"}\n', "line 1 has no prompt"),
        ("a.jsonl", b'{"prompt": 5}\n', '"prompt" must be text'),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(MineDraftError, match=message):
        read(tmp_path, name, content)
