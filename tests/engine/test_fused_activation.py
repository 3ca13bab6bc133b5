"""With more than six rows, the CPU kernels apply the activation inside an MLP whose width is a multiple of 64."""

import pytest
import torch

from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cpu.backend import cpu_backend
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from support import models
from support.engines import Harness, load_worker
from support.lora import EVERY_LINEAR, SCORED, save_adapters, scores

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")]

# Each matrix has a whole group of 256 inputs and a short one.
SIZES = {"hidden_size": 320, "intermediate_size": 384}
FAMILIES = {
    "silu": ("llama", {}),
    "bias": ("llama", {"mlp_bias": True}),
    "gelu and an output norm": ("gemma2", {"head_dim": 16}),
}
PRECISIONS = [{}, {"quantization": "int8"}, {"quantization": "int4"}]
TOKENS = torch.arange(150) * 37 % 250 + 4  # more rows than one read of the weights serves


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    configs = {name: models.tiny_config(family, **SIZES, **changes) for name, (family, changes) in FAMILIES.items()}
    return {
        name: models.save(models.tiny_model(each), tmp_path_factory.mktemp("mlp")) for name, each in configs.items()
    }


@torch.inference_mode()
def logits_in_passes(model, size):
    spans = (SequenceSpan(start, start + size, list(range(38)), size) for start in range(0, len(TOKENS), size))
    return torch.cat([model.run(TOKENS[span.start : span.end], [span]).logits.clone() for span in spans])


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("kernels", [name for name in supported_instruction_sets() if "amx_" not in name])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_bits_of_the_separate_steps(folders, family, kernels, precision):
    # So many threads divide the rows of a block too.
    context = {"backend": cpu_backend(kernels, 8)}
    model = load_worker(folders[family], dtype="bfloat16", device_context=context, **precision).model
    separate = logits_in_passes(model, 5)
    assert separate.isfinite().all()
    assert torch.equal(logits_in_passes(model, 10), separate) and torch.equal(logits_in_passes(model, 150), separate)


@pytest.mark.parametrize("precision", PRECISIONS[:2], ids=str)
@pytest.mark.parametrize("adapter", [EVERY_LINEAR, {"target_modules": ["down_proj"]}], ids=["all", "down_proj"])
def test_an_adapter_is_applied_as_in_the_separate_steps(folders, tmp_path, adapter, precision):
    modules = save_adapters(folders["silu"], tmp_path, own=adapter)[0]
    worker = load_worker(folders["silu"], dtype="bfloat16", lora_modules=modules, **precision)

    def scored(name, pass_tokens):
        harness = Harness(worker, max_num_seqs=1, max_num_batched_tokens=pass_tokens, enable_prefix_caching=False)
        return scores(harness.generate(TOKENS[:30].tolist(), lora_name=name, **SCORED))

    assert scored("own", 32) == scored("own", 6) != scored(None, 32)
