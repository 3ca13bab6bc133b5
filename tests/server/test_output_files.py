"""Commands never lose a user's file, and `generate --file` uses and keeps everything in a record."""

import json
import socket

import pytest

from minedraft.cli.main import main
from minedraft_client import Client, UnavailableError

OLD = '{"text": "an earlier answer"}\n'


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.txt").write_text("first\nsecond\n")
    (tmp_path / "out.jsonl").write_text(OLD)
    return tmp_path / "in.txt", tmp_path / "out.jsonl"


@pytest.fixture
def command(capsys):
    """Runs a command in this process. Returns its exit status, its JSON lines and its standard error."""

    def run(*arguments):
        status, printed = main(list(map(str, arguments))), capsys.readouterr()
        return status, [json.loads(line) for line in printed.out.split("\n")[:-1]], printed.err

    return run


@pytest.fixture
def generate(tiny_server, command):
    return lambda *flags: command("generate", "--url", tiny_server.grpc, "--max-tokens", 4, "--ignore-eos", *flags)


@pytest.mark.parametrize("flags", [(), ("--raw",)])
def test_no_file_changes_while_the_server_is_down(command, files, tmp_path, flags):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # held, and not listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for output in (files[1], tmp_path / "new.jsonl"):
            assert command("generate", "--url", url, "-f", files[0], "-o", output, *flags)[0] == 1
    assert files[1].read_text() == OLD and sorted(tmp_path.iterdir()) == list(files)


@pytest.mark.parametrize("flags", [("generate", "--file", "--output"), ("bench", "--dataset", "--json")])
@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_the_input_is_never_the_output(command, files, tmp_path, flags, link):
    getattr(tmp_path / "link", link)(files[0])
    status, _, errors = command(flags[0], flags[1], files[0], flags[2], tmp_path / "link", "--model", "/no/model")
    assert status == 1 and "it is the file of prompts" in errors and files[0].read_text() == "first\nsecond\n"


def test_two_outputs_cannot_be_one_file(command, files):
    assert "named for two outputs" in command("bench", "--json", files[1], "--trace", files[1], "--model", "/no")[2]


def test_answers_replace_a_file_and_keep_its_mode_and_links(generate, files, tmp_path):
    files[1].chmod(0o640)
    (tmp_path / "link").symlink_to(files[1])
    assert generate("-f", files[0], "-o", tmp_path / "link")[0] == 0
    assert [json.loads(line)["prompt"] for line in files[1].read_bytes().splitlines()] == ["first", "second"]
    assert files[1].stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 3


def test_errors_alone_do_not_replace_a_file(generate, files):
    status, _, errors = generate("-f", files[0], "-o", files[1], "--top-p", 9)
    assert status == 1 and "line 1: top_p" in errors and files[1].read_text() == OLD


def test_a_run_that_stops_halfway_keeps_the_old_file_and_the_new_answers(generate, files, tmp_path, monkeypatch):
    answer = Client.generate

    def until_second(client, prompt, **parameters):
        if prompt == "second":
            raise UnavailableError("the server is shutting down")
        return answer(client, prompt, **parameters)

    monkeypatch.setattr(Client, "generate", until_second)
    status, _, errors = generate("-f", files[0], "-o", files[1], "--raw")
    (partial,) = tmp_path.glob("out.partial-*.jsonl")
    assert status == 1 and files[1].read_text() == OLD
    assert str(partial) in errors and json.loads(partial.read_text())["prompt"] == "first"


def test_a_full_disk_is_a_message(generate, files):
    status, _, errors = generate("-f", files[0], "-o", "/dev/full")
    assert status == 1 and errors.endswith("minedraft: Cannot write '/dev/full': No space left on device.\n")


def test_a_records_parameters_work_and_its_other_keys_are_kept(generate, tmp_path):
    records = [
        {"prompt": "f", "guided_choice": ["x"], "ignore_eos": False, "text": "mine", "error": 0, "input_error": 1},
        {"prompt": "f", "max_new_tokens": 2, "logprobs": 0, "temprature": 1, "topic": "a"},
        {"prompt": "f", "sampling_parameters": {"max_tokens": 3}, "seed": None},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, (chosen, short, nested), errors = generate("-f", tmp_path / "a.jsonl")
    assert (status, chosen["text"], short["output_tokens"], nested["output_tokens"]) == (0, "x", 2, 3)
    assert [chosen.get(key) for key in ("input_text", "input_input_error", "input_error", "error")] == [
        "mine",
        0,
        1,
        None,
    ]
    assert len(short["choice_logprobs"][0]) == 2 and short["topic"] == "a"
    assert 'line 2: "temprature" is not a parameter, and has no effect. Did you mean "temperature"?' in errors
    assert 'only copied to the output: "input_error", "topic"' in errors


def test_a_tables_columns_are_parameters(generate, tmp_path):
    header = "ID;Prompt;Max Tokens;ignore_eos;guided_choice;top_p"
    rows = (header, "7;a;2;TRUE;;0,5", '8;b;;FALSE;"[""x""]";', "9;c;1.000;;;")
    (tmp_path / "a.csv").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    _, (short, chosen, bad), errors = generate("-f", tmp_path / "a.csv")
    assert (short["id"], short["output_tokens"], chosen["text"]) == ("7", 2, "x")
    assert "line 4: max_tokens is 1.000, which has two meanings" in errors and "text" not in bad
