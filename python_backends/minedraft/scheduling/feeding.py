"""The drafter's half of scheduling, for a head that feeds on the target's features.

Features cannot be had again without the target, so every step hands the drafter all those of the step
before, whether it drafts or not. Only one tensor of them is ever held. A sequence whose features were
dropped goes on without drafts, unless it is preempted and so computed again.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from minedraft.protocol import Forwarded, Proposal
from minedraft.scheduling.block_pool import BlockPool
from minedraft.scheduling.drafting import Drafting, Wish
from minedraft.scheduling.sequence import Drafts, Features, Sequence
from minedraft.scheduling.step import Call, Plan, Step

_LOST = -1


@dataclass
class Feeding(Drafting):
    most_drafts: int
    block: int  # positions that it writes past a sequence, whatever k is
    _off: bool = False

    def adopt_target(self, sequence: Sequence, target: BlockPool) -> int:
        """A block that the target adopts yields no features, so it may only adopt those that the drafter can."""
        if self._off or sequence.fed != sequence.target.computed:
            return target.adopt(sequence, sequence.target)
        if sequence.draft.computed != sequence.fed or sequence.draft.in_flight:
            return 0
        self.pool.adopt(sequence, sequence.draft, target.findable(sequence, sequence.target))
        sequence.fed = sequence.draft.computed
        return target.adopt(sequence, sequence.target, sequence.fed)

    def awaited_hashes(self, running: list[Sequence], target: BlockPool) -> set[bytes]:
        prefilled = (each for each in running if each.features and each.draft.computed < each.prompt_length)
        return {digest for each in prefilled for digest in target.coming_hashes(each, each.target, each.draft.computed)}

    def complete(self, plan: Plan, step: Step, running: list[Sequence]) -> None:
        self._off = plan.drafter_off
        step.draft = step.draft or self.call(plan, [], running, 0, 0)
        if step.verify and not self._off:
            for sequence, row in zip(step.verify.sequences, step.verify.batch.rows, strict=True):
                row.keep_features = sequence.fed == row.start

    def take_features(self, call: Call, counts: list[int], tensor: Forwarded) -> None:
        total, offset = sum(counts), 0
        kept = [(sequence, count) for sequence, count in zip(call.sequences, counts, strict=True) if count]
        for index, (sequence, count) in enumerate(kept):
            if not sequence.finished:
                sequence.features = Features(tensor, total, offset, index)
                sequence.fed += count
            offset += count

    def call(
        self, plan: Plan, wishes: list[Wish], others: Iterable[Sequence], tokens: int, prefill_tokens: int
    ) -> Call | None:
        """The verifier's last pass bounds its size."""
        call, wished = self._new_call(plan), {wish.sequence: None for wish in wishes}
        for sequence in (*wished, *others):
            if sequence.features is None:
                continue
            room = min(self.context, self.pool.room(sequence.draft)) - sequence.fed
            if room < 0 or plan.drafter_off:
                self.lose(sequence)
                continue
            picks = 0
            if sequence in wished and room >= self.block:  # the last token needs no draft
                picks = min(plan.k, self.most_drafts, sequence.max_length - len(sequence.tokens) - 1, room + 1)
            self.pool.grow(sequence.draft, sequence.fed + (max(picks - 1, self.block) if picks else 0))
            call.add_fed(sequence, picks)
        return call if call.sequences else None

    def drafted(self, call: Call, proposal: Proposal, tensor: Forwarded) -> None:
        for index, (sequence, row) in enumerate(zip(call.sequences, call.batch.rows, strict=True)):
            if proposal.confidences[index] and not sequence.finished:
                sequence.drafts = Drafts(tensor, index * proposal.width, proposal.confidences[index], row.end + 1)
            # Whatever it wrote for its drafts was built on guessed features.
            sequence.draft.computed = row.end
            self.pool.publish(sequence, sequence.draft)
            self.pool.shrink(sequence.draft, row.end)

    def verified(self, sequence: Sequence, drafts: Drafts) -> None:
        """Nothing is rolled back."""

    def lose(self, sequence: Sequence) -> None:
        super().lose(sequence)
        sequence.features, sequence.fed = None, _LOST
