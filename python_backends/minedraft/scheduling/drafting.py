"""The drafter's half of scheduling: its calls, its pool and the drafts that come back."""

from collections.abc import Iterable
from dataclasses import dataclass

from minedraft.protocol import Batch, Forwarded, Proposal
from minedraft.scheduling.block_pool import BlockPool
from minedraft.scheduling.sequence import Drafts, Sequence
from minedraft.scheduling.step import Call, Plan, Step

# After full acceptance the drafter lacks its last draft and the verifier's token. More is prefill.
_USUAL_LAG = 2


@dataclass(frozen=True)
class Wish:
    """Draft for `sequence`; `ahead` means past the `count` drafts that are being verified now."""

    sequence: Sequence
    ahead: bool = False
    drafts: Drafts | None = None
    count: int = 0


@dataclass
class Drafting:
    pool: BlockPool
    context: int
    target_vocab_size: int

    def adopt_target(self, sequence: Sequence, target: BlockPool) -> int:
        """Takes what the target's prefix cache has of `sequence`. Returns the tokens gained."""
        return target.adopt(sequence, sequence.target)

    def awaited_hashes(self, running: list[Sequence], target: BlockPool) -> set[bytes]:
        """Blocks of the target's that are computed, and can be adopted only after this step."""
        return set()

    def complete(self, plan: Plan, step: Step, running: list[Sequence]) -> None:
        """Adds to a scheduled step whatever keeps the drafter's state up."""

    def take_features(self, call: Call, counts: list[int], tensor: Forwarded) -> None:
        """After the verifier's `call`, with the positions that it confirmed for each row."""

    def call(
        self, plan: Plan, wishes: list[Wish], others: Iterable[Sequence], tokens: int, prefill_tokens: int
    ) -> Call | None:
        """Drafts for `wishes` and catches up on `others`, in a first pass of `tokens` at most."""
        call = self._new_call(plan, report_guesses=any(wish.ahead for wish in wishes))
        claimed: set[bytes] = set()
        # Those that are caught up go first, so that one long prompt cannot crowd them out.
        ready_first = sorted(wishes, key=lambda wish: self.lag(wish.sequence) > _USUAL_LAG)
        behind = [Wish(sequence) for sequence in others if self.lag(sequence) > _USUAL_LAG + plan.k]
        for index, wish in enumerate(ready_first + behind):
            sequence, progress = wish.sequence, wish.sequence.draft
            length = len(sequence.tokens)
            if not self._fits(sequence) or self.pool.next_hash(sequence, progress) in claimed:
                continue
            lag = self.lag(sequence)
            # A prefix that the target found cached is likely to serve later requests too.
            if lag - sequence.cached_tokens > max(_USUAL_LAG + plan.k, plan.most_lag * (sequence.max_length - length)):
                continue
            allowed = tokens if lag <= _USUAL_LAG else min(tokens, prefill_tokens)
            picks = self._picks(plan, wish) if index < len(wishes) and lag + wish.count <= allowed else 0
            end = length if picks else min(length - 1, progress.computed + allowed)
            if not picks and (lag <= _USUAL_LAG or end <= progress.computed):
                continue
            count = wish.count if picks else 0
            tokens -= end - progress.computed + count
            if lag > _USUAL_LAG:
                prefill_tokens -= end - progress.computed
                claimed.update(self.pool.coming_hashes(sequence, progress))
            self.pool.grow(progress, end + count + max(0, picks - 1))
            call.add(sequence, progress, end, picks, wish.drafts, count)
        return call if call.sequences else None

    def _new_call(self, plan: Plan, *, report_guesses: bool = False) -> Call:
        batch = Batch([], target_vocab_size=self.target_vocab_size, report_guesses=report_guesses)
        batch.stop_below, batch.pass_needs, batch.calibration = plan.stop_below, plan.pass_needs, plan.calibration
        return Call(batch)

    def lag(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - sequence.draft.computed

    def drafted(self, call: Call, proposal: Proposal, tensor: Forwarded) -> None:
        """Comes after the verdict of the same step, which decides whether drafts made ahead stand."""
        for index, (sequence, row) in enumerate(zip(call.sequences, call.batch.rows, strict=True)):
            length, fed = len(sequence.tokens), row.start + len(row.tokens)
            confidences, offset = proposal.confidences[index], index * proposal.width
            written = min(row.end, length - 1)
            if row.picks and length > fed:  # made ahead
                if length == row.end + 1 and len(confidences) > 1 and proposal.guesses[index] == sequence.tokens[-1]:
                    confidences, offset = confidences[1:], offset + 1
                else:
                    confidences = []
            if confidences and not sequence.finished:
                sequence.drafts = Drafts(tensor, offset, confidences, length)
            self._settle(sequence, written)

    def verified(self, sequence: Sequence, drafts: Drafts) -> None:
        """The KV of the drafts that were accepted stays; the last draft was never fed."""
        if sequence.draft.blocks:
            self._settle(sequence, min(len(sequence.tokens) - 1, drafts.length + len(drafts.confidences) - 1))

    def lose(self, sequence: Sequence) -> None:
        """What the drafter held of it is gone, or not to be trusted."""
        self.pool.release(sequence.draft)

    def _settle(self, sequence: Sequence, computed: int) -> None:
        progress, drafts = sequence.draft, sequence.drafts
        progress.computed = computed
        self.pool.publish(sequence, progress)
        self.pool.shrink(progress, drafts.length + len(drafts.confidences) - 1 if drafts else computed)

    def _fits(self, sequence: Sequence) -> bool:
        """If not, the sequence goes on without drafts, and its blocks serve the others."""
        length = len(sequence.tokens)
        if length <= self.context:
            self.pool.adopt(sequence, sequence.draft)
            if length <= self.pool.room(sequence.draft):
                return length + 1 < sequence.max_length
        self.pool.release(sequence.draft)
        return False

    def _picks(self, plan: Plan, wish: Wish) -> int:
        """Ahead, the first pick is a guess at the verifier's own token."""
        sequence = wish.sequence
        fed = len(sequence.tokens) + wish.count
        room = min(self.context, self.pool.room(sequence.draft)) - fed + 1
        picks = min(plan.k + wish.ahead, sequence.max_length - fed - 1, room)  # the last token needs no draft
        return picks if picks > wish.ahead else 0
