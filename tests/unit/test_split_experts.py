"""Which of transformers' stacked experts are split into linear layers."""

import pytest
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from minedraft.runtime.layers.experts import ExpertList, split_experts


@pytest.mark.parametrize(
    ("attributes", "is_split"),
    [({}, True), ({"has_post_expert_norm": False}, True), ({"has_post_expert_norm": True}, False)],
)
def test_experts_are_split_unless_a_norm_follows_them(attributes, is_split):
    """In transformers 5.17 no experts have such a norm, and the attribute does not exist."""
    config = Qwen3MoeConfig(hidden_size=8, moe_intermediate_size=4, num_experts=2, num_experts_per_tok=1)
    block = Qwen3MoeSparseMoeBlock(config)
    vars(block.experts).pop("has_post_expert_norm", None)
    vars(block.experts).update(attributes)
    split_experts(block, force=True)
    assert isinstance(block.experts, ExpertList) == is_split
