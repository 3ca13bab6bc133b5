"""`minedraft train-head`, on a tiny target."""

import json

import pytest

from minedraft.cli.main import main
from support.engines import Harness, load_with_head

METHODS = ["eagle", "eagle3", "mtp", "dflash", "dspark"]
PROMPTS = ["Hi", "Why?", "Count"]


@pytest.fixture(scope="module")
def trained(tiny_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = (
        f"--method {','.join(METHODS)} --temperature 0 --max-tokens 24 --epochs 60 --batch-size 1 --learning-rate 0.006"
    )
    command = ["train-head", str(folder / "prompts.txt"), "--model", tiny_folders[0], "-o", str(folder / "heads")]
    assert main([*command, *flags.split(), "--draft-vocab-size", "128", "--num-layers", "1"]) == 0
    return folder / "heads"


@pytest.mark.parametrize("method", METHODS)
def test_a_trained_head_has_most_of_its_drafts_accepted(trained, tiny_folders, tiny_oracle, method):
    """Training uses dense attention and serving uses paged attention, so this also checks that the two agree."""
    pair = load_with_head(tiny_folders[0], str(trained / method))
    assert pair[1].describe().method == method
    prompts = [tiny_oracle.chat(text) for text in PROMPTS]
    answers = Harness(*pair, "parallel", 3).generate_all(prompts, max_tokens=24)
    assert [answer.ids for answer in answers] == [
        tiny_oracle.greedy(prompt, 24, ignore_eos=False) for prompt in prompts
    ]
    accepted, drafted = (
        sum(getattr(each.request, name) for each in answers) for name in ("accepted_tokens", "draft_tokens")
    )
    assert drafted > 30 and accepted > 2 / 3 * drafted


def test_a_reduced_vocabulary_is_saved_where_the_format_has_one(trained):
    sizes = {
        method: json.loads((trained / method / "config.json").read_text()).get("draft_vocab_size") for method in METHODS
    }
    assert sizes == {"eagle": None, "eagle3": 128, "mtp": None, "dflash": 128, "dspark": 128}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("Hi", ["--method", "medusa"], "no trainable method 'medusa'"),
        ("", [], "has no prompts"),
        ("Hi\n" + "x" * 9000, [], "The prompt at line 2 has 9018 tokens"),
        ('{"messages": [5]}', [], "line 1: messages[0] must be an object"),
        ("Hi", ["--target-device", "cuda:99"], "no GPU 'cuda:99'"),
        ("Hi", ["--max-tokens", str(10**12)], "hidden states may take"),
        ("Hi", ["-o", "/"], "not an empty folder"),
    ],
)
def test_bad_input_fails_with_a_message(tiny_folders, tmp_path, capsys, text, flags, message):
    (tmp_path / "prompts").write_text(text)
    assert (
        main(
            ["train-head", str(tmp_path / "prompts"), "--model", tiny_folders[0], "-o", str(tmp_path / "head"), *flags]
        )
        == 1
    )
    assert message in capsys.readouterr().err
