"""Checks that a model supports tensor parallelism, and reads its sharding plan from transformers."""

import re

from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.quantisation import needs_library_layers
from minedraft.errors import StartupError

_BY_HEAD = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
_LATENT_BY_HEAD = {"q_proj": "colwise", "q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}
_DELTA_NET_BY_HEAD = {f"in_proj_{part}": "colwise" for part in ("qkv", "z", "b", "a")} | {"out_proj": "rowwise"}
_KV_PROJECTION = re.compile(r"\blayers\.(\d+)\.self_attn\.[kv]_proj$")


def sharding_plan(name: str, architecture: Architecture, ranks: int) -> dict[str, str]:
    """Maps name patterns of the decoder's linear layers to `colwise` (split outputs) or `rowwise` (split inputs)."""

    def refuse(reason: str) -> StartupError:
        return StartupError(f"'{name}' cannot use --tensor-parallel-size {ranks}: {reason}.")

    if needs_library_layers(architecture.config):
        raise refuse(f"its {architecture.quantisation} weights cannot be split; use one GPU or unquantised weights")
    config = architecture.config.get_text_config()
    plan: dict[str, str] = getattr(config, "base_model_tp_plan", None) or {}
    latent = any(layer.latent_dim for layer in architecture.layers)
    by_head = {f"layers.*.self_attn.{part}": style for part, style in (_LATENT_BY_HEAD if latent else _BY_HEAD).items()}
    if config.model_type == "gpt_oss":  # transformers leaves its attention whole because of the sinks, which we split
        plan = by_head
    if not by_head.items() <= plan.items():
        raise refuse(f"transformers has no plan that splits the attention of '{config.model_type}' by head")
    heads = config.num_attention_heads
    kv_heads = sorted({layer.kv_heads for layer in architecture.layers if not layer.recurrent})
    # The KV heads are divided between the ranks, or each is replicated on the same number of ranks.
    sizes = [
        size
        for size in range(1, heads + 1)
        if heads % size == 0 and all(count % size == 0 or size % count == 0 for count in kv_heads)
    ]
    if ranks not in sizes:
        raise refuse(
            f"its {heads} attention heads and {kv_heads[0]} KV heads do not both divide by {ranks}; "
            f"choose from {', '.join(map(str, sizes))}"
        )
    if recurrent := next(filter(None, (layer.recurrent for layer in architecture.layers)), None):
        if recurrent.key_heads % ranks:
            raise refuse(f"the {recurrent.key_heads} key heads of its recurrent layers do not divide by {ranks}")
        # transformers' plan repeats the whole recurrence on every rank.
        plan = plan | {f"layers.*.linear_attn.{part}": style for part, style in _DELTA_NET_BY_HEAD.items()}
    return {pattern: style for pattern, style in plan.items() if style in ("colwise", "rowwise")}


def shard_count(architecture: Architecture, layer_name: str, ranks: int) -> int:
    """The number of different shards of a split layer. Keys and values have at most one for each KV head."""
    if match := _KV_PROJECTION.search(layer_name):
        return min(ranks, architecture.layers[int(match[1])].kv_heads)
    return ranks
