"""Random operands for the LoRA kernels, and the checks that every implementation must pass."""

import torch

from minedraft.checkpoints.lora_layers import LoraMatrices
from minedraft.runtime.backends.lora import AdapterRows, LoraWeights

RANKS = [{1: 8, 3: 37}, {}, {1: 1, 2: 16}]  # for each part, by adapter
ADAPTERS, COUNTS = [1, 0, 3, 2, 1, 4, 3], [1, 2, 19, 5, 2, 1, 1]  # the fourth adapter has nothing for this layer


class Case:
    def __init__(self, kernels, dtype, device="cpu", inputs=1100, widths=(530, 24, 7)):
        random = torch.Generator().manual_seed(0)

        def matrix(*shape):
            return (torch.randn(shape, generator=random) / shape[1] ** 0.5).to(dtype)

        self.kernels, self.widths, self.device = kernels, widths, torch.device(device)
        self.parts = [
            {each: LoraMatrices(matrix(rank, inputs), matrix(width, rank), each / 2) for each, rank in ranks.items()}
            for ranks, width in zip(RANKS, widths, strict=True)
        ]
        self.weights = LoraWeights.stack(self.parts, widths, 4, dtype, self.device)
        self.by_row = torch.tensor(ADAPTERS).repeat_interleave(torch.tensor(COUNTS)).tolist()
        self.x, self.y = (matrix(len(self.by_row), size) * size**0.5 for size in (inputs, sum(widths)))
        self.rows = AdapterRows(64, 4, self.device)

    def run(self, indices, tokens=None):
        """Runs these rows as one pass. With `tokens`, the layer is an embedding table."""
        self.rows.set([self.by_row[index] for index in indices], [1] * len(indices))
        y = self.y[indices].to(self.device)
        if tokens is None:
            self.kernels.add(self.weights, self.rows, self.x[indices].to(self.device), y)
        else:
            self.kernels.add_embeddings(self.weights, self.rows, tokens.to(self.device), y)
        return y.cpu()

    def expected(self, x):
        y = self.y.double()
        for part, columns in zip(self.parts, y.split(self.widths, 1), strict=True):
            for row, adapter in enumerate(self.by_row):
                if each := part.get(adapter):
                    columns[row] += each.scale * each.b.double() @ (each.a.double() @ x[row].double())
        return y


def check_values(case):
    everything, tolerance = list(range(len(case.x))), max(1e-5, 4 * torch.finfo(case.y.dtype).eps)
    torch.testing.assert_close(case.run(everything).double(), case.expected(case.x), atol=tolerance, rtol=tolerance)
    # An embedding table has one part.
    case.parts, case.widths, case.y = case.parts[:1], case.widths[:1], case.y[:, : case.widths[0]].contiguous()
    case.weights = LoraWeights.stack(case.parts, case.widths, 4, case.y.dtype, case.device)
    tokens = torch.arange(len(case.x)) * 35
    expected = case.expected(torch.nn.functional.one_hot(tokens, case.x.shape[1]))
    torch.testing.assert_close(case.run(everything, tokens).double(), expected, atol=tolerance, rtol=tolerance)


def check_bits(case):
    """A row's result is the same alone, in any order and beside a NaN. A row with no adapter is not touched."""
    everything = list(range(len(case.x)))
    case.x[4] = torch.nan
    together = case.run(everything)
    assert torch.equal(together[1:3], case.y[1:3]) and together.isnan().any(1).nonzero().tolist() == [[4]]
    for indices in ([0], [21], [26, 1, 5], everything[:4:-1]):
        assert torch.equal(case.run(indices), together[indices])
