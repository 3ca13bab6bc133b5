"""The GPU kernels around the model against plain torch: sampling, the logit processors, acceptance and the inputs."""

import random

import msgspec
import pytest
import torch

from minedraft.protocol import SamplingParams
from minedraft.runtime.backends import reference_inputs
from minedraft.runtime.backends.cpu.backend import best_cpu_backend
from minedraft.runtime.backends.cuda import filters, inputs, penalties, sampling
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.backends.reference_inputs import StagedRow
from minedraft.runtime.backends.sampling import NO_TOKEN
from minedraft.runtime.input_batch import LogitRows
from support.compiling import assert_kernels_compile
from support.sampling import NON_FINITE_CASES, assert_non_finite_rows_are_marked, process, sample, sampler_for

# The interpreter computes with numpy, which warns of the infinities that the kernels expect.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def samplings(rows):
    seeds = [(row * 0x9E3779B97F4A7C15) % 2**64 for row in range(rows)]
    return [SamplingParams(temperature=row % 3 * 0.6, seed=seed, choice=row % 4) for row, seed in enumerate(seeds)]


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("size", [1, 259, 5001])
def test_sampling_equals_torch_and_the_cpu_kernel(kernel_device, size):
    """A CPU drafter and a GPU verifier must draw the same noise."""
    torch.manual_seed(0)
    scores = torch.randn(24, size + 2)[:, :size]
    scores[::2, 1:4100] = -torch.inf  # as after a filter, which may leave whole chunks empty
    given = samplings(24), [70_001 * row for row in range(24)]
    tokens, confidence = sample(triton_backend(), scores.clone().to(kernel_device), *given)
    expected, expected_confidence = sample(torch_backend(), scores.clone(), *given)
    assert tokens.tolist() == expected.tolist() == sample(best_cpu_backend(1), scores.clone(), *given)[0].tolist()
    torch.testing.assert_close(confidence.cpu(), expected_confidence, atol=0, rtol=1e-4)


def test_a_position_offset_gives_the_noise_of_the_later_position(kernel_device):
    scores, plain = torch.zeros(24, 259), samplings(24)
    shifted = [msgspec.structs.replace(each, position_offset=100 * row) for row, each in enumerate(plain)]
    expected = sample(torch_backend(), scores.clone(), plain, [7 + 100 * row for row in range(24)])[0]
    for backend, device in ((triton_backend(), kernel_device), (torch_backend(), "cpu")):
        assert sample(backend, scores.clone().to(device), shifted, [7] * 24)[0].tolist() == expected.tolist()


def test_the_noise_itself_agrees_to_rounding(kernel_device):
    """Between two tokens of equal score, the confidence is the sigmoid of the difference in noise."""
    keys = ints([[1, -1 - row, -1, row, 0] for row in range(100)])
    expected = torch_backend().sampling.sample(torch.zeros(100, 2), keys)[1]
    got = sampling.sample(torch.zeros(100, 2, device=kernel_device), keys.to(kernel_device))[1]
    torch.testing.assert_close(got.cpu(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [7, 4099])
def test_biases_penalties_and_the_temperature_have_the_same_bits_as_torch(kernel_device, size):
    torch.manual_seed(0)
    rng, common = random.Random(0), [0, 1, 5, size // 2, size - 1]
    options = {
        "temperature": [0.0, 0.7, 1.0],
        "repetition_penalty": [1.0, 1.0, 1.3, 0.7],
        "presence_penalty": [0.0, 0.0, 0.5],
        "frequency_penalty": [0.0, 0.0, -0.3],
        "logit_bias": [(), ((1, 2.0), (5, -100.0)), tuple((token, token / 99) for token in range(0, size, 9))],
        "end_ids": [(), (1, size - 1)],
        "min_length": [7, 8],
    }
    given = [
        SamplingParams(**{name: rng.choice(values) for name, values in options.items()}, prompt_length=3)
        for _ in range(24)
    ]
    histories = [rng.choices(common, k=7) for _ in given]
    drafts = ints([rng.choices([*common, -1, -1], k=5) for _ in given])
    logits = torch.randn(len(given), size + 3) * 3
    on_device = logits.clone().to(kernel_device)
    process(triton_backend(), on_device[:, :size], given, histories, drafts.to(kernel_device))
    process(torch_backend(), logits[:, :size], given, histories, drafts)
    assert torch.equal(on_device.cpu(), logits) and logits.isinf().any()


def filter_case(size, num_rows):
    """Peaked, flat, tied and mostly masked rows, each with some mix of the filters."""
    torch.manual_seed(size)
    rng = random.Random(size)
    options = {
        "top_k": [0, 0, 0, 1, 2, 40, size - 1, 2**31],
        "top_p": [1.0, 1.0, 1e-9, 0.31, 0.903, 0.987],
        "min_p": [0.0, 0.0, 0.0, 0.001, 0.05, 1.0],
    }
    given = [
        SamplingParams(temperature=1.0, seed=row, **{name: rng.choice(values) for name, values in options.items()})
        for row in range(num_rows)
    ]
    logits = torch.randn(num_rows, size) * torch.tensor([rng.choice([0.1, 3, 6]) for _ in given])[:, None]
    logits[::2] = logits[::2].bfloat16().float()  # many ties
    logits[::5] = logits[::5].round()  # more ties, with zeros of both signs
    logits[1::7] -= 40
    logits[3::7, :30] += 12  # as in a real vocabulary, the likely tokens are adjacent
    logits[2::7, 3:-2] = -torch.inf
    return logits, given


@pytest.mark.parametrize(("size", "num_rows"), [(1, 6), (65, 40), (4500, 36), (151_936, 64)])
def test_the_filters_keep_what_torch_keeps(kernel_device, size, num_rows):
    if kernel_device == "cpu" and size > 10_000:
        pytest.skip("too slow in the interpreter")
    logits, given = filter_case(size, num_rows)
    got = process(triton_backend(), logits.clone().to(kernel_device), given).cpu()
    # Where the mass reaches p only within rounding, either side is right. Small vocabularies have no such row.
    margin = 2e-6 if size > 10_000 else 0
    least, most = (
        process(torch_backend(), logits.clone(), [with_top_p(each, 1 + sign * margin) for each in given])
        for sign in (-1, 1)
    )
    assert (least <= got).all() and (got <= most).all()
    assert size == 1 or (got.isinf() != logits.isinf()).any(dim=1).sum() > num_rows / 3


def with_top_p(given, factor):
    return msgspec.structs.replace(given, top_p=given.top_p * factor) if given.top_p < 1 else given


def test_a_filtered_row_has_the_same_bits_alone_and_in_a_batch_and_torchs_token(kernel_device):
    logits, given = filter_case(2100, 10)
    together = sample(triton_backend(), logits.clone().to(kernel_device), given, [9] * 10)
    assert together[0].tolist() == sample(torch_backend(), logits.clone(), given, [9] * 10)[0].tolist()
    for row in range(10):
        alone = sample(triton_backend(), logits[row : row + 1].clone().to(kernel_device), given[row : row + 1], [9])
        assert [each.item() for each in alone] == [each[row].item() for each in together]


@pytest.mark.parametrize("name", NON_FINITE_CASES)
def test_logits_that_are_not_finite_are_marked(kernel_device, name):
    assert_non_finite_rows_are_marked(triton_backend(), NON_FINITE_CASES[name], kernel_device)


@pytest.mark.parametrize("counted", [False, True])
def test_acceptance_equals_torch(kernel_device, counted):
    rng = random.Random(0)
    input_ids, columns = [], []
    for slot in rng.sample(range(60), 60):
        input_ids += [0] * rng.randint(0, 2)  # a chunk of a prompt
        num_logits = rng.randint(1, 6)
        num_reachable = rng.choice([num_logits, num_logits, rng.randint(0, num_logits)])
        for depth in range(num_logits):
            columns.append((len(input_ids), slot, 3 + depth, depth if depth < num_reachable else -1))
            input_ids.append(int(rng.random() < 0.9))
    sampled = torch.tensor([int(rng.random() < 0.9) for _ in columns])
    confidences = torch.tensor([rng.choice([0.5] * 9 + [torch.nan]) for _ in columns])
    results = []
    for backend, device in ((triton_backend(), kernel_device), (torch_backend(), "cpu")):
        described = (ints(each, device) for each in zip(*columns, strict=True))
        rows = LogitRows(torch.tensor(input_ids, device=device), *described, 5)
        state, counts = ints([[7] * 12] * 60, device), ints([[0, 1, 0]] * 60, device)
        given = sampled.to(device), confidences.to(device), rows, state[:, :10], counts if counted else None
        results.append([each.tolist() for each in (backend.sampling.commit(*given), state, counts)])
    assert results[0] == results[1]
    assert NO_TOKEN in results[0][0] and any(7 not in row[3:7] for row in results[0][1])


def input_case(seed, device="cpu", size=37, num_blocks=13):
    """The arguments of `build_inputs` for random rows, whose drafts include ids outside the vocabulary."""
    rng, num_groups, block_size, max_rows = random.Random(seed), 1 + seed % 2, 3, 5
    max_tokens = num_blocks * block_size + 1
    torch.manual_seed(seed)
    state = torch.randint(100, (6, max_tokens + num_groups * num_blocks), dtype=torch.int32)
    staged, token, logit = [], 0, 0
    for slot in rng.sample(range(6), rng.randint(1, max_rows)):
        length, start = rng.randint(1, 7), rng.randint(0, max_tokens - 12)
        num_drafts = rng.randint(0, length - 1)
        num_logits, end = rng.choice([0, 1, num_drafts + 1]), start + length
        staged += StagedRow(slot, start, end, num_drafts, rng.randint(0, 9), token, logit, num_logits, end + seed % 4)
        token, logit = token + length, logit + num_logits
    padding = StagedRow(0, 0, rng.choice([token, size]) - token, 0, 0, token, logit, size - logit, 0)
    writes = rng.sample(range(state.numel()), rng.choice([0, state.numel() // 3]))
    staged = [
        len(staged) // len(padding),
        len(writes),
        *staged,
        *padding,
        *writes,
        *rng.choices(range(100), k=len(writes)),
    ]
    shapes = (size,), (size,), (max_rows + 2,), (num_groups, max_rows + 1, num_blocks), (max_rows + 1,), (5, size)
    tensors = (
        *(ints([*staged, *[-9] * 50]), state, torch.randint(-40, 140, (16,), dtype=torch.int32)),
        *(ints([100, 101][:num_groups]), torch.zeros(size, dtype=torch.long)),
        *(torch.zeros(shape, dtype=torch.int32) for shape in shapes),
    )
    return *(each.to(device) for each in tensors), block_size, 100, seed // 2 % 2


def test_the_inputs_equal_torch(kernel_device):
    for seed in range(12):
        num_blocks = 1100 if seed == 3 else 13
        got, expected = (input_case(seed, device, num_blocks=num_blocks) for device in (kernel_device, "cpu"))
        inputs.build_inputs(*got)
        reference_inputs.build_inputs(*expected)
        assert [each.tolist() for each in got[:11]] == [each.tolist() for each in expected[:11]]
        assert 0 <= got[4].min() <= got[4].max() < 100


def launch_every_kernel():
    given = [SamplingParams(temperature=0.7, top_p=0.9, presence_penalty=1.0, logit_bias=((1, 1.0),))] * 2
    for vocab_size in (50_257, 151_936, 262_144):
        sampler, batch = sampler_for(triton_backend(), vocab_size, given)
        rows = LogitRows(torch.zeros(2, dtype=torch.long), *ints([[0, 1]] * 4), 1)
        sampler.verify(torch.zeros(2, vocab_size), batch, rows, ints([[0] * 33] * 2))
    inputs.build_inputs(*input_case(1, size=2048, num_blocks=2560))


def test_every_kernel_compiles_for_three_gpus():
    assert_kernels_compile(launch_every_kernel, filters, inputs, penalties, sampling)
