"""Describes a draft head, in one form for all checkpoint formats. head_formats.py reads those."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from minedraft.checkpoints.architecture import Architecture
from minedraft.errors import StartupError
from minedraft.protocol import MAX_DRAFTS, HiddenStateSpec


class UnsupportedHeadError(Exception):
    """The head cannot be used with this target. The message is the reason, for `head_refusal`."""


@dataclass(frozen=True)
class BlockDraftConfig:
    """The settings of DFlash, DFlash2 and DSpark. drafters/heads/block.py explains blocks, slots and anchors."""

    size: int  # slots
    mask_token: int
    # The slot that predicts the first draft: 1 if a slot predicts its own token, 0 if it predicts the next token.
    first_slot: int
    causal: tuple[bool, ...]  # for each layer: whether attention within the block is causal
    window_from_anchor: bool = False  # whether a sliding window is measured from the anchor, not from each slot
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    markov_rank: int = 0
    markov_type: str = "vanilla"
    confidence: bool = False
    confidence_with_markov: bool = False
    # DFlash2's.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0


@dataclass(frozen=True)
class Head:
    """A draft head's config, in one form for all checkpoint formats. `network` selects the class that runs it."""

    method: str  # as in the settings
    network: Literal["eagle", "eagle3", "mtp", "native_mtp", "gemma4", "block", "dflash2"]
    architecture: Architecture  # of its own layers, with the target's vocabulary and context
    hidden_state_spec: HiddenStateSpec
    target_hidden_size: int
    draft_vocab_size: int
    options: frozenset[str] = frozenset()  # EAGLE-3's boolean options that are set
    block: BlockDraftConfig | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # prefixes of tensor names: the checkpoint's to ours

    @property
    def max_drafts(self) -> int:
        return min(MAX_DRAFTS, self.block.size - self.block.first_slot) if self.block else MAX_DRAFTS


def head_refusal(name: str, target_name: str, reason: str) -> StartupError:
    return StartupError(f"'{name}' cannot draft for '{target_name}': {reason}.")
