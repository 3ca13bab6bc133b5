"""Random inputs for a gated delta net's recurrence, and ways to cut them into passes."""

import random
from dataclasses import replace

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from minedraft.checkpoints.architecture import KVCacheSpec
from minedraft.checkpoints.recurrent import RecurrentSpec
from minedraft.checkpoints.state_table import restore_entry, save_entry
from minedraft.protocol import KVCacheGroup
from minedraft.runtime.attention_metadata import AttentionMetadata, SequenceSpan
from minedraft.runtime.backends.delta_rule import DeltaWeights
from minedraft.runtime.kv_cache import allocate_kv_cache

BLOCK_SIZE, MAX_DRAFTS, NUM_RUNNING = 4, 5, 3
ODD_SIZES = RecurrentSpec(key_heads=2, value_heads=6, key_dim=12, value_dim=20, conv_size=4)


class Case:
    """One sequence's inputs, and a cache whose states start out as NaN."""

    def __init__(self, rule, spec=ODD_SIZES, dtype=torch.float32, device="cpu", length=24, drafting=False):
        torch.manual_seed(0)
        self.rule, self.spec, self.device, self.length = rule, spec, torch.device(device), length
        widths = spec.channels, spec.parts[2], spec.value_heads, spec.value_heads
        self.inputs = [torch.randn(length, width).to(dtype) for width in widths]
        rates, bias = -torch.rand(spec.value_heads) / 4, torch.linspace(-8, 2, spec.value_heads)
        self.weights = [torch.randn(spec.conv_size, spec.channels), rates, bias, torch.randn(spec.value_dim)]
        group = KVCacheGroup(NUM_RUNNING, recurrent=True, num_saved_states=2, max_drafts=MAX_DRAFTS)
        layers, options = [KVCacheSpec(0, 0, recurrent=spec)], {"keys_by_slot": True, "drafting": drafting}
        (self.cache,) = allocate_kv_cache(layers, [KVCacheGroup(1), group], BLOCK_SIZE, dtype, self.device, **options)
        self.cache.recurrent.matrices.fill_(torch.nan), self.cache.recurrent.log.fill_(torch.nan)

    def expected(self):
        """The outputs of transformers' own functions, in float32."""
        spec, (qkv, z, b, a), (conv, rates, bias, norm) = self.spec, (x.float() for x in self.inputs), self.weights
        mixed = stock.causal_conv1d_fn(qkv.T[None], conv.T, activation="silu").transpose(1, 2)
        dims = spec.key_dim, spec.key_dim, spec.value_dim
        heads = [x.unflatten(2, (-1, dim)) for x, dim in zip(mixed.split(list(spec.parts), 2), dims, strict=True)]
        # transformers 5.17 needs a query and a key for each value head.
        heads = [x.repeat_interleave(spec.value_heads // x.shape[2], 2) for x in heads]
        gates = (rates * torch.nn.functional.softplus(a + bias))[None], b.sigmoid()[None]
        output, _ = stock.torch_chunk_gated_delta_rule(*heads, *gates, use_qk_l2norm_in_kernel=True)
        gated = stock.Qwen3_5RMSNormGated(spec.value_dim)
        gated.weight.data = norm
        return gated(output[0], z.unflatten(1, (-1, spec.value_dim))).flatten(1).detach()

    def run(self, *rows, drafts_only=False):
        """Each row is (table, start, end, drafts, wrong drafts). Returns each row's outputs before its wrong drafts."""
        spans = [SequenceSpan(start, end, table, 0, drafts) for table, start, end, drafts, _ in rows]
        metadata = AttentionMetadata.of(spans, self.device, num_groups=2)
        inputs = [
            torch.cat([part for _, start, end, _, wrong in rows for part in (x[start : end - wrong], x[:wrong] * 9)])
            for x in self.inputs
        ]
        out = self.rule.run(
            self.cache,
            replace(metadata, committed_ends=None) if drafts_only else metadata,
            DeltaWeights(*(each.to(self.device) for each in self.weights), 1e-6),
            *(each.to(self.device) for each in inputs),
        )
        parts = out.cpu().split([span.end - span.start for span in spans])
        return [part[: len(part) - row[4]] for part, row in zip(parts, rows, strict=True)]

    def table(self, state, entries=()):
        table = [state] + [0] * (self.length // BLOCK_SIZE + 2)
        for index, entry in dict(entries).items():
            table[index] = entry
        return table

    def whole(self):
        return self.run((self.table(0), 0, self.length, 0, 0))[0]


def check_chunks_and_drafts(case, seed=0):
    """Two sequences in random chunks, with drafts of which some are wrong, and with padding beside them."""
    whole, chance, done = case.whole(), random.Random(seed), [0, 0]
    while min(done) < case.length:
        rows = []
        for state in (each for each in chance.sample(range(2), 2) if done[each] < case.length):
            end = min(case.length, done[state] + chance.randint(1, 8))
            drafts = chance.randint(0, min(MAX_DRAFTS, end - done[state] - 1))
            rows.append((case.table(state), done[state], end, drafts, chance.randint(0, drafts)))
        *outputs, padding = case.run(*rows, (case.table(NUM_RUNNING), 0, 2, 0, 0))
        assert not padding.any()
        for (table, start, *_), output in zip(rows, outputs, strict=True):
            done[table[0]] += len(output)
            assert torch.equal(output, whole[start : done[table[0]]])
    assert case.cache.recurrent.matrices[2:].isnan().all()


def check_saved_states(case):
    """States are saved after a pass's first token and after its drafts, and two sequences start from one of them."""
    whole, saves = case.whole(), case.table(0, {1: save_entry(0), 2: save_entry(1)})
    case.run((saves, 0, 7, 0, 0))
    case.run((saves, 7, 13, 5, 4))  # the second state is saved wrongly at first
    case.run((saves, 9, 13, 3, 0))
    for start, saved in ((8, 0), (12, 1)):
        first, second = (case.table(state, {start // BLOCK_SIZE - 1: restore_entry(saved)}) for state in (1, 2))
        outputs = case.run((first, start, start + 1, 0, 0), (second, start, start + 5, 4, 3))
        outputs += case.run((first, start + 1, start + 4, 0, 0), (second, start + 2, start + 4, 0, 0))
        for own in (outputs[::2], outputs[1::2]):
            assert torch.equal(torch.cat(own), whole[start : start + 4])


def check_a_drafters_rounds(case):
    """Steps of one draft, more of them than the log holds, and then a round from the last committed token again."""
    whole, table = case.whole(), case.table(1)
    for start, end, accepted in ((0, 1, 4), (5, 7, -1), (6, 8, 2), (10, 11, 0)):
        assert torch.equal(case.run((table, start, end, 0, 0))[0], whole[start:end])
        for depth in range(MAX_DRAFTS + 1):
            output = case.run((table, end + depth, end + depth + 1, 0, int(depth >= accepted)), drafts_only=True)[0]
            assert torch.equal(output, whole[end + depth :][: len(output)])
