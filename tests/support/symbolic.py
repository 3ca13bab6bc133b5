"""Workers without tensors, whose KV cache holds at each position the whole prefix that was computed into it.

So a read of a stale, freed or wrongly shared block fails an assertion. Like the real workers, they know only what the
updates have told them.
"""

from collections import deque

from minedraft.protocol import DraftOutput, VerifyOutput, guesses_hold

VOCAB_SIZE = 5


def next_token(prefix):
    return hash(tuple(prefix)) % VOCAB_SIZE


class SymbolicWorker:
    def __init__(self, info):
        self.info = info
        self.error = None  # raised once, by the next pass
        self.reload()

    def describe(self):
        return self.info

    def reload(self):
        self.tokens, self.tables, self.kv = {}, {}, {}

    def apply(self, update):
        for slot in list(self.tokens) if update.reset else update.freed_slots:
            del self.tokens[slot], self.tables[slot]
        for request in update.new_requests:
            assert request.slot not in self.tokens
            self.tokens[request.slot], self.tables[request.slot] = list(request.tokens), {}
        for slot, tokens in update.new_tokens:
            self.tokens[slot] += tokens
        assert all(len(tokens) <= self.info.max_model_len + 1 for tokens in self.tokens.values())
        for group, slot, index, block in update.new_blocks:
            assert 0 <= block < self.info.groups[group].num_blocks
            self.tables[slot][group, index] = block

    def raise_if_failing(self):
        error, self.error = self.error, None
        if error:
            raise error

    def compute(self, slot, entries, start):
        """Writes `entries[start:]` to the cache, checking that each reads the entries before it."""
        assert len(entries) <= self.info.max_model_len
        for group, spec in enumerate(self.info.groups):
            for position in range(start, len(entries)):
                self.kv[self._address(group, slot, position)] = entries[position]
            for position in range(max(0, start + 1 - spec.window) if spec.window else 0, len(entries)):
                assert self.kv[self._address(group, slot, position)] == entries[position], "the KV of another prefix"

    def input_tokens(self, row, tensors):
        drafts = [token for tensor in tensors for token in tensor][row.draft_offset :][: row.num_drafts]
        tokens = self.tokens[row.slot][: row.end - row.num_drafts] + drafts
        assert len(tokens) == row.end
        return tokens

    def _address(self, group, slot, position):
        index, offset = divmod(position, self.info.block_size)
        return group, self.tables[slot][group, index], offset


def prefixes(tokens):
    return [tuple(tokens[: length + 1]) for length in range(len(tokens))]


class SymbolicVerifier(SymbolicWorker):
    """Runs a pass only when it is collected, so the engine has done everything that it can do before then."""

    slow = False  # if True, a collect with a time limit gets no output

    def reload(self):
        super().reload()
        self.queued = deque()

    def verify(self, command, tensors):
        if batch := command.submit:
            if batch.update.reset:
                self.queued.clear()
            self.queued.append((batch, [list(tensor) for tensor in (*tensors, batch.inline_drafts)]))
            assert len(self.queued) <= 2
        if not command.collect or (self.slow and command.max_wait):
            return None, None
        oldest = self.queued.popleft()
        output, hidden_states = self._run(*oldest)
        if batch and batch.guesses and not guesses_hold(batch, oldest[0].rows, output):
            output.next_discarded = True
            self.apply(self.queued.pop()[0].update)
        return output, hidden_states or None

    def _run(self, batch, tensors):
        self.raise_if_failing()
        self.apply(batch.update)
        output, hidden_states = VerifyOutput([], started=1.0, seconds=0.01), []
        for row in batch.rows:
            fed = self.input_tokens(row, tensors)
            self.compute(row.slot, prefixes(fed), row.start)
            tokens = fed[: row.end - row.num_drafts]
            while row.sample and tokens == fed[: len(tokens)]:
                tokens.append(next_token(tokens))
            output.tokens.append(tokens[row.end - row.num_drafts :])
            if row.sample:
                self.tokens[row.slot] = tokens
            hidden_states += prefixes(fed)[row.start :] * row.return_hidden_states
        return output, hidden_states


class SymbolicDrafter(SymbolicWorker):
    """A draft model or, if its info has a hidden state spec, a draft head."""

    mistakes = 0  # a bit for each position modulo 5

    def draft(self, command, tensors):
        self.raise_if_failing()
        self.apply(command.update)
        output, drafts = DraftOutput([], max(1, *(row.max_new_drafts for row in command.rows))), []
        for row in command.rows:
            tokens = self._head_pass(row, tensors) if self.info.hidden_state_spec else self.input_tokens(row, tensors)
            length = len(tokens)
            for _ in range(row.max_new_drafts):
                tokens.append((next_token(tokens) + (self.mistakes >> len(tokens) % 5 & 1)) % VOCAB_SIZE)
            if not self.info.hidden_state_spec:
                self.compute(row.slot, prefixes(tokens[: max(length, len(tokens) - 1)]), row.start)
            drafts += tokens[length:] + [-1] * (output.width - row.max_new_drafts)
            output.confidences.append([0.5] * row.max_new_drafts)
            output.first_drafts.append(drafts[-output.width])
        return output, drafts

    def _head_pass(self, row, tensors):
        """A position's hidden state is the prefix up to it, and its KV is that prefix and the next token."""
        tokens = self.tokens[row.slot][: row.end + 1]
        assert tensors[0][row.hidden_offset :][: row.end - row.start] == prefixes(tokens)[row.start : row.end]
        num_scratch = max(row.max_new_drafts - 1, self.info.draft_block_size) if row.max_new_drafts else 0
        self.compute(row.slot, prefixes(tokens)[1:] + [("scratch", row.slot)] * num_scratch, row.start)
        return tokens
