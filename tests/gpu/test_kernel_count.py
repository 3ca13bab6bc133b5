"""Which kernels a forward launches, ours and torch's. Ours are only recorded, so no GPU or interpreter runs them."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from minedraft.drafters import loader as drafter_loader
from minedraft.runtime import loader
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.layers.fused import use_fused_ops
from minedraft.runtime.models.generic import AttentionState
from support import heads, models, multimodal
from support.engines import load_with_head, load_worker

pytestmark = pytest.mark.slow

# torch's operators that allocate or make a view. Those that may copy instead do so through `copy_`.
NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "as_strided", "view", "reshape", "flatten", "unflatten"),
    *(
        "select",
        "slice",
        "alias",
        "detach",
        "to",
        "contiguous",
        "unsqueeze",
        "narrow",
        "split",
        "tensor_split",
        "chunk",
    ),
}
DEPEND_ON_THE_BATCH = {"linear", "mm", "addmm", "mean", "rms_norm"}
OPTIONS = {"dtype": "bfloat16", "block_size": 16}


@pytest.fixture
def kernels_of(monkeypatch):
    """Returns a function that lists the kernels that some work launches."""
    launched = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda self, _: lambda *_, **__: launched.append(self.fn.__name__)
    )
    monkeypatch.setattr(loader, "probe", lambda *_: lambda *_: None)  # the kernels compute nothing here
    for module in (loader, drafter_loader):
        monkeypatch.setattr(module, "time_passes", lambda *_: ())

    def record(work):
        launched.clear()
        with (
            torch.inference_mode(),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            work()
        operators = [event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")]
        kernels = [name.replace("linear_tma_", "linear_") for name in launched]  # either one is a matrix product
        return kernels + [name for name in operators if name not in NO_KERNEL]

    return record


def context_of(model, count):
    end = model.info.max_model_len
    span = SequenceSpan(end - count, end, [0] * (end // 16), 1)
    return model.forward_context(AttentionMetadata.of([span], num_groups=len(model.info.groups)))


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_dense_layer_launches_at_most_ten_kernels(batch_invariant, kernels_of, tmp_path):
    folder = models.save(models.tiny_model(models.tiny_config("qwen3", head_dim=16, attention_bias=True)), tmp_path)
    backend = triton_backend(batch_invariant=batch_invariant)
    model = load_worker(folder, device_context={"backend": backend}, max_model_len=1024, **OPTIONS).model
    for count in (1, 600):
        context, x = context_of(model, count), torch.zeros(count, 64, dtype=torch.bfloat16)
        inputs = x, x, model.forward.rotary(context.positions, x.dtype), context
        kernels = kernels_of(lambda inputs=inputs: model.forward.layers[1](*inputs))
        if batch_invariant:
            assert len(kernels) <= 10 and "merge_kernel" in kernels and kernels.count("linear_kernel") == 4, kernels
        else:
            assert "linear_kernel" not in kernels and kernels.count("linear") == 4


def test_a_layer_of_qwen3_5_launches_at_most_13_kernels(kernels_of, tmp_path):
    folder = models.save(multimodal.tiny_wrapper("qwen3.5", linear_num_value_heads=8), tmp_path)
    model = load_worker(folder, device_context={"backend": triton_backend()}, max_model_len=1024, **OPTIONS).model
    decoder, context, x = model.forward._body, context_of(model, 6), torch.zeros(1, 6, 64, dtype=torch.bfloat16)
    inputs = x, decoder.rotary_emb(x, context.positions[None, None]), AttentionState(context)
    for layer, own in ((decoder.layers[1], "recurrence_kernel"), (decoder.layers[2], "rotate_and_store_kernel")):
        kernels = kernels_of(lambda layer=layer: layer(*inputs))
        assert len(kernels) <= 13 and own in kernels, kernels


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "cohere", "gpt2"])
def test_a_generic_forward_runs_none_of_torchs_products_or_means(family, kernels_of, tmp_path):
    folder = models.save(models.tiny_model(models.tiny_config(family)), tmp_path)
    model = load_worker(folder, device_context={"backend": triton_backend()}, **OPTIONS).model
    kernels = kernels_of(lambda: model.forward(torch.zeros(3, dtype=torch.long), context_of(model, 3)))
    assert "linear_kernel" in kernels and not DEPEND_ON_THE_BATCH & set(kernels)


@pytest.mark.parametrize("name", ["eagle3, speculators, every switch", "mtp, speculators", "glm4_moe"])
def test_a_head_runs_on_the_kernels_and_so_do_its_experts(name, kernels_of, tmp_path):
    case = heads.build(name, tmp_path)
    site = {"backend": triton_backend()}
    verifier, drafter = load_with_head(case.target, case.head, case.method, device_context=site, **OPTIONS)
    target, model, tokens = verifier.model, drafter.proposer.model, torch.zeros(3, dtype=torch.long)
    with torch.inference_mode():
        hidden_states = target.forward(tokens, context_of(target, 3)).hidden_states
    kernels = set(kernels_of(lambda: model.forward(tokens, context_of(model, 3), hidden_states)))
    assert {"linear_kernel", "rms_norm_kernel"} <= kernels and not {"linear", "mean", "rms_norm"} & kernels
    if name == "glm4_moe":
        assert {"route_kernel", "grouped_linear_kernel"} <= kernels and "topk" not in kernels


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere"])
@torch.inference_mode()
def test_a_familys_norm_computes_the_same_on_the_kernels(family, kernel_device):
    """They scale by the weight, scale by one plus the weight, and subtract the mean."""
    norm = models.tiny_model(models.tiny_config(family)).model.norm.to(kernel_device)
    x = torch.randn(1, 3, 64, device=kernel_device) + 1
    expected = norm(x)
    assert "forward" in vars(use_fused_ops(norm, triton_backend()))
    torch.testing.assert_close(norm(x), expected)
