"""A seed gives the tokens that it gave in the release, on the same kernels."""

from pathlib import Path

import pytest

from compatibility import seeded
from compatibility.models import save_model
from compatibility.stored import read_reference
from support.engines import SPECULATIVE_MODES, Harness, load_worker

pytestmark = pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text().split(), reason="needs AVX2")


@pytest.fixture(scope="module", params=seeded.FAMILIES)
def family(request, tmp_path_factory):
    """Its name, the target's folder and a loaded drafter."""
    name = request.param
    draft_model = save_model(name, tmp_path_factory.mktemp("drafter"), noise=0.03)
    drafter = load_worker(draft_model, drafting=True, device="cpu:0")
    return name, save_model(name, tmp_path_factory.mktemp("target")), drafter


@pytest.mark.parametrize("dtype", seeded.DTYPES)
@pytest.mark.parametrize("kernels", seeded.KERNELS)
def test_tokens_and_logprobs_match_the_release(family, kernels, dtype, monkeypatch):
    name, target, drafter = family
    monkeypatch.setenv("MINEDRAFT_KERNELS", kernels)
    verifier = load_worker(target, dtype=dtype, device="cpu:0")  # one thread is faster for so small a model
    expected = read_reference("seeded-1")[f"{name} {dtype} {kernels}"]
    # Half of the speculative modes each time, for speed. Every dtype, and each set of kernels, still meets them all.
    half = (seeded.KERNELS.index(kernels) + seeded.DTYPES.index(dtype)) % 2
    for mode in ("plain", *SPECULATIVE_MODES[half::2]):
        outputs = seeded.generate(Harness(verifier, None if mode == "plain" else drafter, mode, 2))
        for request, stored in expected.items():
            output, where = outputs[request], f"request '{request}' in mode {mode}"
            assert output["ids"] == stored["ids"], where
            assert output["logprobs"] == [
                [ids, ranks, pytest.approx(values, abs=1e-5)] for ids, ranks, values in stored["logprobs"]
            ], where
