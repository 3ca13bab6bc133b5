"""Detokenising and stop strings, with field cases 24 to 27."""

import itertools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from minedraft.checkpoints.hub import fetch
from minedraft.checkpoints.vocabulary import load_tokenizer
from minedraft.engine.text import Detokenizer, TextStream, Vocabulary
from support.models import SMALL

HELLO, PARROT, CLEVER, REPLACEMENT = 19556, [10813, 116, 246], [179, 219, 120], 24211


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(SMALL, fetch(SMALL, weights=False))


@pytest.fixture(scope="module")
def sentencepiece():
    """As Llama 2's: a space is part of the next word, the first one is stripped, and bytes stand in for the rest."""
    tokens = ["<s>", "▁", "a", "b", "▁a", "▁b", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.add_special_tokens(["<s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def chunks(tokenizer, prompt, groups, stops=(), include_stop=False):
    stream, texts = TextStream(Detokenizer(Vocabulary(tokenizer), prompt, skip_special=True), stops, include_stop), []
    for group in groups:
        if any(stream.push(token, may_stop=True) for token in group):
            break
        texts.append(stream.take(final=False))
    return [*texts, stream.take(final=True)]


def every_grouping(ids):
    for cuts in itertools.product([False, True], repeat=len(ids) - 1):
        bounds = [0, *(index for index, cut in enumerate(cuts, 1) if cut), len(ids)]
        yield [ids[start:end] for start, end in itertools.pairwise(bounds)]


@pytest.mark.parametrize("ending", [[], PARROT[:2], [REPLACEMENT]])
def test_case_24_characters_that_span_tokens(byte_level, ending):
    ids = CLEVER + PARROT + ending
    for groups in every_grouping(ids):
        texts = chunks(byte_level, [HELLO], groups)
        assert "".join(texts) == byte_level.decode(ids) == "聪🦜" + "\ufffd" * bool(ending)
        assert "\ufffd" not in "".join(texts[:-1])


@given(
    words=st.lists(st.sampled_from([" a", " ab", "b", " ", "🦜", " 聪", "é"]), min_size=1, max_size=40),
    cut=st.integers(1, 30),
)
def test_case_25_spaces_survive(sentencepiece, words, cut):
    prompt, whole = "a" + "".join(words[:cut]), "a" + "".join(words)
    ids, prompt_ids = sentencepiece.encode(whole), sentencepiece.encode(prompt)
    if ids[: len(prompt_ids)] == prompt_ids:
        groups = [[token, 0] for token in ids[len(prompt_ids) :]]  # a special token in between changes nothing
        assert "".join(chunks(sentencepiece, prompt_ids, groups)) == whole[len(prompt) :]


def test_case_26_a_prompt_that_ends_inside_a_character_is_not_repeated(byte_level):
    assert "".join(chunks(byte_level, [HELLO, *PARROT[:2]], [PARROT[2:], [HELLO]])) == "🦜Hello"
    assert chunks(byte_level, [HELLO, *PARROT[:2]], [PARROT[2:]]) == ["🦜", ""]
    assert chunks(byte_level, [HELLO, REPLACEMENT], [[HELLO]]) == ["Hello", ""]


@given(ids=st.lists(st.one_of(st.integers(0, 300), st.integers(0, 49_300)), max_size=60))
def test_case_27_any_ids_join_up_to_their_full_decoding(byte_level, sentencepiece, ids):
    expected = byte_level.backend_tokenizer.decode(ids, skip_special_tokens=True)
    assert "".join(chunks(byte_level, [HELLO], [[token] for token in ids])) == expected
    assert "".join(chunks(sentencepiece, [4], [[token] for token in ids])) == "".join(chunks(sentencepiece, [4], [ids]))


@given(
    text=st.text("ab 聪", max_size=30),
    stops=st.lists(st.text("ab 聪", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_text_ends_at_the_first_stop_string_to_be_completed(byte_level, text, stops, include):
    ids, expected = byte_level.encode(text), text
    for count in range(len(ids) + 1):
        so_far = byte_level.decode(ids[:count])
        if found := [(so_far.index(stop), len(stop)) for stop in stops if stop in so_far]:
            expected = so_far[: min(found)[0] + min(found)[1] * include]
            break
    assert "".join(chunks(byte_level, [HELLO], [[token] for token in ids], stops, include)) == expected
