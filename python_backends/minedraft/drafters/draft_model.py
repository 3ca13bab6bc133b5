"""Drafting with a smaller model that shares the target's tokenizer: one pass for each draft."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.protocol import Batch, chance
from minedraft.runtime.layout import Span
from minedraft.runtime.model import Model
from minedraft.sampling.picking import Pick, penalty_context, pick_tokens


def draft_with_model(model: Model, batch: Batch, forwarded: Sequence[Tensor]) -> tuple[Tensor, list[list[float]]]:
    """Drafts as [rows, most picks], and the confidence of each draft that was made."""
    rows = batch.rows
    tokens = model.gather_tokens(rows, forwarded)
    computed = tokens.split([row.end - row.start for row in rows])
    # The target's table may be padded further than ours, and it may pick from the padding.
    known = tokens.where(tokens < model.info.vocab_size, 0)
    logits = model.run(known, [Span(row.start, row.end, row.blocks, min(row.picks, 1)) for row in rows])

    drafts = tokens.new_zeros(len(rows), max(1, *(row.picks for row in rows)))
    confidences: list[list[float]] = [[] for _ in rows]
    survival = [1.0] * len(rows)  # the chance that all of a row's drafts so far pass
    live = [index for index, row in enumerate(rows) if row.picks]
    for made in range(drafts.shape[1] if live else 0):
        picks = []
        for index in live:
            row = rows[index]
            context = penalty_context(row, computed[index], drafts[index]) if row.sampling.penalised else None
            picks.append(Pick(row.sampling, row.end + made, context))
        picked, confidence = pick_tokens(model.kernels, logits[:, : batch.target_vocab_size], picks)
        drafts[torch.tensor(live, device=drafts.device), made] = picked
        for index, value in zip(live, confidence.tolist(), strict=True):
            confidences[index].append(value)
            survival[index] *= chance(value, batch.calibration)
        live = batch.worth_drafting_on({index: survival[index] for index in live if made + 1 < rows[index].picks})
        if not live:
            break
        spans = [Span(rows[index].end + made, rows[index].end + made + 1, rows[index].blocks, 1) for index in live]
        logits = model.run(picked if len(live) == len(picked) else drafts[live, made], spans)
    return drafts, confidences
