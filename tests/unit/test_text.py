"""Incremental detokenization, stop strings, and the strings and bytes of tokens."""

import itertools

import pytest
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from minedraft.checkpoints.hub import fetch
from minedraft.checkpoints.vocabulary import load_tokenizer
from minedraft.engine.inputs.parameters import parse_parameters
from minedraft.engine.outputs.detokenizer import Detokenizer, TextStream, Vocabulary
from minedraft.engine.outputs.request import Request, ServedModel
from minedraft.protocol import TokenLogprobs
from support.models import SMALL
from support.tokenizers import sentencepiece_tokenizer

HELLO, PARROT, CHINESE_CHARACTER, REPLACEMENT = 19556, [10813, 116, 246], [179, 219, 120], 24211  # in SMALL
FIRST_BYTE = 7  # the id of <0x00> in the `sentencepiece` fixture


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(SMALL, fetch(SMALL, weights=False))


@pytest.fixture(scope="module")
def sentencepiece():
    return sentencepiece_tokenizer()


def chunks(tokenizer, prompt, groups, stops=(), include_stop=False):
    """The text that is sent after each group of tokens, and then at the end."""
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
def test_a_character_that_spans_tokens_is_sent_whole(byte_level, ending):
    ids = CHINESE_CHARACTER + PARROT + ending
    for groups in every_grouping(ids):
        texts = chunks(byte_level, [HELLO], groups)
        assert "".join(texts) == byte_level.decode(ids) == "聪🦜" + "\ufffd" * bool(ending)
        assert "\ufffd" not in "".join(texts[:-1])


@given(
    words=st.lists(st.sampled_from([" a", " ab", "b", " ", "🦜", " 聪", "é"]), min_size=1, max_size=40),
    cut=st.integers(1, 30),
)
def test_leading_spaces_are_kept_after_the_prompt_and_after_special_tokens(sentencepiece, words, cut):
    prompt, whole = "a" + "".join(words[:cut]), "a" + "".join(words)
    ids, prompt_ids = sentencepiece.encode(whole), sentencepiece.encode(prompt)
    if ids[: len(prompt_ids)] == prompt_ids:
        groups = [[token, 0] for token in ids[len(prompt_ids) :]]  # a special token in between changes nothing
        assert "".join(chunks(sentencepiece, prompt_ids, groups)) == whole[len(prompt) :]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(byte_level):
    assert "".join(chunks(byte_level, [HELLO, *PARROT[:2]], [PARROT[2:], [HELLO]])) == "🦜Hello"
    assert chunks(byte_level, [HELLO, *PARROT[:2]], [PARROT[2:]]) == ["🦜", ""]
    assert chunks(byte_level, [HELLO, REPLACEMENT], [[HELLO]]) == ["Hello", ""]


@given(ids=st.lists(st.one_of(st.integers(0, 300), st.integers(0, 49_300)), max_size=60))
def test_the_chunks_of_any_ids_join_up_to_their_full_decoding(byte_level, sentencepiece, ids):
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


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_is_found_at_any_offset_of_a_long_unstreamed_answer(byte_level, include):
    vocabulary, stop, letter = Vocabulary(byte_level), "one two three", byte_level.encode("x")
    for length in range(240, 290):
        stream = TextStream(Detokenizer(vocabulary, [HELLO], skip_special=True), [stop], include)
        assert any(stream.push(token, may_stop=True) for token in letter * length + byte_level.encode(stop))
        assert stream.take(final=True) == "x" * length + stop * include


def outputs(tokenizer, prompt, ids, sizes, **parameters):
    """Commits `ids` to a request with logprobs, `sizes` at a time, and returns the deltas. Token 0 is its EOS."""
    model = ServedModel(Vocabulary(tokenizer), len(tokenizer), 1000, frozenset([0]), True)
    parameters = parse_parameters({"max_tokens": len(ids), **parameters})
    request, deltas, tokens = Request(model, prompt, parameters, True, None), [], iter(ids)
    for size in itertools.cycle(sizes):
        group = list(itertools.islice(tokens, size))
        logprobs = [TokenLogprobs([token], [-1.0], [1]) for token in group] * (parameters.logprobs is not None)
        request.choices[0].commit(group, logprobs)
        deltas += request.take_output().deltas
        if deltas[-1].finish_reason:
            break
    return deltas


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


TEXT = st.text("ab \n🦉聪é\ufffd", min_size=1, max_size=12) | st.text(min_size=1, max_size=12)
SIZES = st.lists(st.integers(1, 5), min_size=1, max_size=4)
STOPS = st.lists(st.text("ab 🦉é", min_size=1, max_size=2), max_size=2)


@given(text=TEXT, sizes=SIZES, stops=STOPS, include=st.booleans(), prompt=st.sampled_from([[0], [0, 44]]))
def test_token_strings_and_bytes_join_to_the_text(tokenizer, text, sizes, stops, include, prompt):
    ids = [*tokenizer.encode(text), 0]
    assume(tokenizer.decode(ids[:-1]) == text)  # SmolLM2 has no token for some bytes
    parameters = {"stop": stops, "include_stop_str_in_output": include}
    deltas = outputs(tokenizer, prompt, ids, sizes, logprobs=0, **parameters)
    expected = outputs(tokenizer, prompt, ids, [len(ids)], **parameters)[0]
    assert [id_ for delta in deltas for id_ in delta.token_ids] == expected.token_ids
    for delta in deltas:
        assert [entry.ids[0] for entry in delta.logprobs] == delta.token_ids
        assert len(delta.token_texts) == len(delta.token_ids)
    tokens = [token for delta in deltas for token in delta.token_texts]
    assert "".join(token.text for token in tokens) == "".join(delta.text for delta in deltas) == expected.text
    assert b"".join(token.data for token in tokens) == expected.text.encode()


@given(ids=st.lists(st.integers(1, 262), min_size=1, max_size=40), sizes=SIZES, stops=STOPS)
def test_the_strings_of_any_tokens_join_to_the_text(byte_level, sentencepiece, ids, sizes, stops):
    for tokenizer in (sentencepiece, byte_level):
        tokens = [
            each for delta in outputs(tokenizer, [44], ids, sizes, logprobs=0, stop=stops) for each in delta.token_texts
        ]
        text = outputs(tokenizer, [44], ids, [len(ids)], stop=stops)[0].text
        assert "".join(token.text for token in tokens) == text
    assert b"".join(token.data for token in tokens).decode(errors="replace") == text


def test_a_token_keeps_its_leading_space_and_its_part_of_a_character(byte_level, sentencepiece):
    (delta,) = outputs(sentencepiece, [4], sentencepiece.encode("b b🦉"), [9], logprobs=0)
    assert [token.text for token in delta.token_texts] == [" b", " b", "", "", "", "🦉"]
    assert [token.data for token in delta.token_texts] == [b" b", b" b", b"\xf0", b"\x9f", b"\xa6", b"\x89"]
    text = " a" + "".join(map(chr, range(0x20, 0x200))) + "🦉\ufffd"
    for tokenizer, space in [(byte_level, ""), (sentencepiece, " ")]:
        assert b"".join(map(Vocabulary(tokenizer).token_bytes, tokenizer.encode(text))) == (space + text).encode()


@pytest.mark.parametrize(
    ("parameters", "reason"), [({}, None), ({"stop": ["x", "b"]}, "b"), ({"stop_token_ids": [5]}, 5)]
)
def test_a_choice_reports_what_stopped_it(sentencepiece, parameters, reason):
    assert outputs(sentencepiece, [4], [4, 5, 0], [3], **parameters)[-1].stop_reason == reason


class CountingVocabulary(Vocabulary):
    decoded_tokens = 0

    def decode(self, ids):
        self.decoded_tokens += len(ids)
        return super().decode(ids)


def assert_decoded_in_linear_time(tokenizer, word, ids):
    """Puts `word` before and after the ids, and bounds the number of tokens that the tokenizer is given."""
    vocabulary = CountingVocabulary(tokenizer)
    detokenizer = Detokenizer(vocabulary, [word], skip_special=True)
    text = "".join(detokenizer.push(token) for token in [*ids, word])
    assert detokenizer.flush() == ""
    assert vocabulary.decoded_tokens < 80 * len(ids)
    assert vocabulary.decode([word]) + text == vocabulary.decode([word, *ids, word])


@pytest.mark.parametrize(
    "ids",
    [
        pytest.param(PARROT[2:] * 3000, id="continuation bytes"),
        pytest.param(PARROT[:2] * 1500 + PARROT[2:], id="incomplete characters"),
        pytest.param([REPLACEMENT] * 3000, id="replacement characters"),
    ],
)
def test_a_long_run_of_invalid_utf8_takes_linear_time(byte_level, ids):
    assert_decoded_in_linear_time(byte_level, HELLO, ids)


def test_tokens_that_all_end_inside_a_character_take_linear_time():
    backend = Tokenizer(models.BPE({"a": 0, "Ã": 1, "©Ã": 2, "©": 3}, []))  # "Ã©" is the two bytes of "é"
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert_decoded_in_linear_time(tokenizer, 0, [1, *[2] * 3000, 3])


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\xff" * 3000, id="invalid bytes"),
        pytest.param(b"\xff" + "聪a".encode() * 750, id="valid bytes after an invalid one"),
        pytest.param(("🦜" + "\ufffd" * 1000 + "🦜").encode(), id="replacement characters"),
    ],
)
def test_a_long_run_of_fallback_bytes_takes_linear_time(sentencepiece, data):
    assert_decoded_in_linear_time(sentencepiece, 4, [FIRST_BYTE + byte for byte in data])
