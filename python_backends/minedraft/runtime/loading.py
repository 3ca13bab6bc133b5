"""From a worker's settings to a language model that is ready to run."""

import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture, refusal
from minedraft.checkpoints.sharding import sharding_plan
from minedraft.checkpoints.workers import Checkpoint, needs_of_partner, read_model
from minedraft.errors import StartupError
from minedraft.protocol import Needs
from minedraft.runtime.assembly import assemble, check_weights_fit, make_pool, report_loaded
from minedraft.runtime.generic import GenericForward, UnsupportedAttentionError
from minedraft.runtime.layout import Layout, Span
from minedraft.runtime.llama import TorchLlama, is_llama_shaped
from minedraft.runtime.model import Model, time_passes
from minedraft.runtime.native.kernels import NativeKernels
from minedraft.runtime.native.llama import NativeLlama
from minedraft.runtime.passes import Forward, PagedPass
from minedraft.runtime.ranks import Leader, Ranks
from minedraft.runtime.shards import keep_shard
from minedraft.runtime.site import Site, find_site
from minedraft.settings import WorkerSettings

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 8


def load_model(settings: WorkerSettings, *, needs: Needs | None = None, ranks: Ranks | None = None) -> Model:
    """The target. Without `needs`, it sends what its partner takes. Without `ranks`, this is rank 0."""
    checkpoint = read_model(settings)
    needs = needs_of_partner(settings) if needs is None else needs
    if ranks or settings.tensor_parallel_size == 1:
        return load_at(find_site(settings, drafting=False, ranks=ranks), checkpoint, needs)
    sharding_plan(settings.model, checkpoint.architecture, settings.tensor_parallel_size)
    leader = Leader(settings)
    try:
        model = load_at(find_site(settings, drafting=False, ranks=leader), checkpoint, needs)
    except BaseException:
        leader.close()
        raise
    model.leader = leader
    return model


@torch.inference_mode()
def load_at(site: Site, checkpoint: Checkpoint, needs: Needs, *, fuse: bool = True) -> Model:
    """Every rank runs this in step."""
    started, settings, ranks = time.perf_counter(), site.settings, site.ranks
    dtype = sizing.weight_dtype(settings, checkpoint.architecture)
    logger.info("%s: loading %s weights on %s", site.role, dtype, settings.device)
    check_weights_fit(site, checkpoint)
    if ranks:
        ranks.connect(site.device)
    fuse = fuse and is_llama_shaped(checkpoint.architecture.config)
    try:
        forward, sharded = _make_forward(site, checkpoint, needs, getattr(torch, dtype), fuse)
        model = assemble(site, checkpoint, forward)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"'{settings.model}' does not fit on {site.device}: {str(error).split(' If ')[0]}"
        ) from error

    def slowest(seconds: float) -> float:
        return max(ranks.counts(int(seconds * 1e9))) / 1e9 if ranks else seconds

    model.info = msgspec.structs.replace(
        model.info,
        needs=needs,
        pass_seconds=time_passes(model.trial_pass, model.info.max_model_len, slowest),
        sharded_bytes=tuple(ranks.counts(sharded)) if ranks else (),
    )
    what = f"{'fused' if fuse else 'generic'} forward" + (f" in {ranks.size} ranks" if ranks else "")
    report_loaded(site, model.info, what, time.perf_counter() - started)
    return model


def _make_forward(
    site: Site, checkpoint: Checkpoint, needs: Needs, dtype: torch.dtype, fuse: bool
) -> tuple[Forward, int]:
    """And the bytes of this rank's shard."""
    settings, architecture, kernels, ranks = site.settings, checkpoint.architecture, site.kernels, site.ranks
    options = {"config": architecture.config, "dtype": getattr(torch, sizing.kv_dtype(settings, architecture))}
    if architecture.quantisation:  # such layers are made on their device, and cannot be moved
        options["device_map"] = site.device
    stock = read_weights(settings.model, AutoModelForCausalLM, str(checkpoint.folder), **options)
    if not (ranks or architecture.quantisation):
        stock.to(site.device)
    check = None if fuse else _probe(site, architecture, stock)
    sharded = 0
    if ranks:  # on the host, where the whole model is only mapped
        sharded = keep_shard(stock, sharding_plan(settings.model, architecture, ranks.size), ranks)
        stock.to(site.device)
        ranks.meet()
    if check:
        generic = GenericForward(stock, kernels, dtype, needs, *([ranks.gather] if ranks else []))
        check(generic, dtype)
        return generic, sharded
    if isinstance(kernels, NativeKernels) and not ranks:
        positions = sizing.context_length(settings, architecture, drafting=site.drafting)
        return NativeLlama(stock, kernels.library, dtype, positions, needs), sharded
    return TorchLlama(stock, kernels, dtype, needs, settings.tensor_parallel_size), sharded


def read_weights(name: str, kind: Any, folder: str | None, **options: Any) -> Any:
    """A transformers model of class `kind`, with every tensor that it needs."""
    try:
        model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True, **options)
    except Exception as error:  # a cut-off file, a wrong shape, a missing quantisation library
        raise StartupError(f"Cannot load the weights of '{name}': {str(error).strip().splitlines()[0]}") from error
    if report["missing_keys"]:
        raise refusal(name, f"its checkpoint lacks the tensor {min(report['missing_keys'])}")
    return model.eval().requires_grad_(False)


def _probe(site: Site, architecture: Architecture, stock: Any) -> Callable[[Forward, torch.dtype], None]:
    """Any family may take the generic forward, so two paged passes must reproduce one stock pass, run now."""
    name, count = site.settings.model, min(_PROBE_TOKENS, architecture.context)
    tokens = torch.arange(count).mul(37).add(11) % architecture.vocab_size

    def attempt(run: Callable[[], Tensor]) -> Tensor:
        try:
            return run().float().cpu()
        except UnsupportedAttentionError as error:
            raise refusal(name, str(error)) from None
        except Exception as error:
            raise refusal(name, f"its model code does not run on a packed batch ({error!r})") from error

    expected = attempt(lambda: stock(input_ids=tokens[None].to(stock.device), use_cache=False).logits[0])

    def check(forward: Forward, dtype: torch.dtype) -> None:
        pool = make_pool(site, architecture, 1, count)

        def half(start: int, end: int) -> Tensor:
            paged = PagedPass(site.kernels, pool, Layout.of([Span(start, end, [0], end - start)], site.device))
            return forward(tokens[start:end].to(site.device), paged, None).wanted

        got = attempt(lambda: torch.cat([half(0, count // 2), half(count // 2, count)]))
        tolerance = 1e-3 if dtype == torch.float32 and not architecture.quantisation else 0.15
        if dtype != torch.int8 and not (got - expected).norm() <= tolerance * expected.norm():
            raise refusal(name, "with paged attention its logits differ from transformers' own")

    return check
