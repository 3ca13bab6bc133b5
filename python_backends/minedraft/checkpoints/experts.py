"""Checks the numbers in a config that say how a mixture of experts (MoE) routes its tokens."""

from typing import Any

# Families name these differently.
_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "moe_k")


def routing_problem(config: Any) -> str | None:
    """Describes why no router could choose experts as this config says, if that is so."""
    count, top_k = (_first_value(config, keys) for keys in (_COUNT_KEYS, _TOP_K_KEYS))
    if not count or top_k is None:
        return None
    groups, top_groups = (_first_value(config, (key,)) for key in ("n_group", "topk_group"))
    if groups is not None and top_groups is not None and getattr(config, "topk_method", None) != "greedy":
        if groups < 1 or count % groups:
            return f"n_group ({groups}) does not divide its {count} experts"
        if not 1 <= top_groups <= groups:
            return f"topk_group cannot be {top_groups} when n_group is {groups}"
        count = count // groups * top_groups
    return None if 1 <= top_k <= count else f"a token chooses {top_k} of {count} experts"


def _first_value(config: Any, keys: tuple[str, ...]) -> int | None:
    """A family that has a list, with a value for each layer, is not checked."""
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int)), None)
