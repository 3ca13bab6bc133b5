"""Truncates a long prompt for a draft model, which then sees only its start and its end.

That saves most of the drafter's prefill and attention, and costs some acceptance. The target sees the whole prompt,
so the output is the same.
"""

import msgspec

from minedraft.scheduling.sequence import Sequence

_TYPICAL_OUTPUT_TOKENS = 128
_MIN_KEPT_TOKENS = 512  # with fewer, acceptance falls faster than the cost
_MIN_GAIN = 1.5  # a prefill that exceeds its budget by less than this factor is left whole


def expected_output(sequence: Sequence) -> int:
    """Estimates the length of its whole output. On average, a running request is halfway through."""
    generated = len(sequence.tokens) - sequence.prompt_length
    return min(sequence.max_length - sequence.prompt_length, max(_TYPICAL_OUTPUT_TOKENS, 2 * generated))


def omitted_positions(sequence: Sequence, prefill_per_token: float, context: int, num_cached: int = 0) -> range:
    """Returns the part of the prompt that the drafter should not see, which is empty if it should see all.

    The drafter may prefill `prefill_per_token` for each token of the output still to come. It has `context` positions,
    and the KV of the prompt's first `num_cached`.
    """
    prompt, length = sequence.prompt_length, len(sequence.tokens)
    fits = length <= context
    if fits and prompt - num_cached <= _MIN_GAIN * _MIN_KEPT_TOKENS:
        return range(0)
    budget = max(_MIN_KEPT_TOKENS, prefill_per_token * min(expected_output(sequence), sequence.max_length - length))
    if fits and prompt - num_cached <= _MIN_GAIN * budget:
        return range(0)
    # The cuts are at round numbers, so that requests with a long common prefix share the drafter's cached blocks.
    kept = 1 << int(min(budget, context / 2)).bit_length() >> 1
    step = max(1, kept // 4)
    return range(kept // 2, (prompt - kept // 2) // step * step)


def truncated(sequence: Sequence, omitted: range) -> Sequence:
    """Returns a sequence of its prompt without the `omitted` positions. The two share their state in the drafter."""
    count, sampling = len(omitted), sequence.sampling
    sampling = msgspec.structs.replace(
        sampling,
        prompt_length=sequence.prompt_length - count,
        min_length=max(0, sampling.min_length - count),
        position_offset=count,
    )
    prompt = sequence.tokens[: omitted.start] + sequence.tokens[omitted.stop : sequence.prompt_length]
    return Sequence(prompt, sequence.max_length - count, sampling, sequence.salt, draft=sequence.draft)


def drafter_view(sequence: Sequence) -> Sequence:
    """Returns the sequence that the drafter sees, with its latest tokens. `sequence.draft` counts its positions."""
    if (view := sequence.truncated) is None:
        return sequence
    view.tokens += sequence.tokens[len(view.tokens) + sequence.num_omitted :]
    return view
