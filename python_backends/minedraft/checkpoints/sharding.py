"""Whether a model can be split between ranks, by transformers' sharding plan."""

from minedraft.checkpoints.architecture import Architecture
from minedraft.errors import StartupError

_BY_HEAD = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}


def sharding_plan(name: str, architecture: Architecture, ranks: int) -> dict[str, str]:
    """Patterns of the decoder's linear layers, each `colwise` (its outputs are split) or `rowwise` (its inputs)."""

    def refuse(reason: str) -> StartupError:
        return StartupError(f"'{name}' cannot use --tensor-parallel-size {ranks}: {reason}.")

    if architecture.quantisation:
        raise refuse(f"its {architecture.quantisation} weights cannot be split; use one GPU or unquantised weights")
    config = architecture.config.get_text_config()
    plan: dict[str, str] = getattr(config, "base_model_tp_plan", None) or {}
    if any(plan.get(f"layers.*.self_attn.{part}") != style for part, style in _BY_HEAD.items()):
        raise refuse(f"transformers has no plan that splits the attention of '{config.model_type}' by head")
    heads, kv_heads = config.num_attention_heads, sorted({layer.kv_heads for layer in architecture.layers})
    sizes = [size for size in range(1, heads + 1) if not any(count % size for count in (heads, *kv_heads))]
    if ranks not in sizes:
        raise refuse(
            f"its {heads} attention heads and {kv_heads[0]} KV heads do not both divide by {ranks}; "
            f"choose from {', '.join(map(str, sizes))}"
        )
    return {pattern: style for pattern, style in plan.items() if style in ("colwise", "rowwise")}
