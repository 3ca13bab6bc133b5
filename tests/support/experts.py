"""Random experts and routings, for comparing a backend's operations with their definitions."""

from functools import partial

import torch

from minedraft.runtime.backends.experts import Activation, ExpertsBackend, Routing
from minedraft.runtime.layers.experts import Expert, FusedExperts, linear_over
from minedraft.runtime.layers.linear import load_linear

CLAMPED = Activation(slope=1.702, limit=1.0, offset=1.0)
# The number of experts, and how they are chosen.
ROUTINGS = [
    (1, Routing(1)),
    (7, Routing(3, normalize=False, scale=2.0)),
    (130, Routing(8)),
    (15, Routing(4, sigmoid=True, scale=2.5, groups=5, top_groups=2)),
    (256, Routing(8, sigmoid=True, groups=8, top_groups=4)),
]


def check_routing(backend, count, routing, device="cpu"):
    torch.manual_seed(count)
    logits, bias = torch.randn(5, count) * 2, torch.randn(count) * 0.1 if routing.sigmoid else None
    logits[4] = torch.nan  # as in a padding row: the choices must still be valid indices
    expected = ExpertsBackend().route(logits[:4], bias, routing)
    weights, indices = backend.experts.route(logits.to(device), None if bias is None else bias.to(device), routing)
    torch.testing.assert_close((weights[:4].cpu(), indices[:4].cpu().long()), expected)
    assert 0 <= indices.min() <= indices.max() < count


class RandomExperts:
    """`count` experts with biases, and `tokens` inputs. Expert 0 is chosen by all of them, and the last one by none."""

    def __init__(self, count, top_k, hidden, inner, tokens, dtype=torch.float32, device="cpu", activation=CLAMPED):
        torch.manual_seed(hidden)
        self.activation, self.dtype = activation, dtype
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        self.matrices = [(torch.randn(count, *shape) / shape[1] ** 0.5).to(device, dtype) for shape in shapes]
        self.biases = [(torch.randn(count, shape[0]) / 4).to(device, dtype) for shape in shapes]
        self.x = torch.randn(tokens, hidden).to(device, dtype)
        preferences = torch.rand(tokens, count) + (torch.arange(count) == 0) - (torch.arange(count) == count - 1).int()
        self.indices = preferences.topk(top_k).indices.to(device)
        self.weights = torch.rand(tokens, top_k).to(device)

    def load(self, backend, prepare=lambda layer: None):
        """Returns a function that runs a slice of the tokens. `prepare` is called with each source layer."""
        experts = [
            Expert(*(linear_over(matrix[e], bias[e]) for matrix, bias in zip(self.matrices, self.biases, strict=True)))
            for e in range(len(self.biases[0]))
        ]
        for layer in (layer for expert in experts for layer in expert.children()):
            prepare(layer)
        load = partial(load_linear, backend=backend, dtype=self.dtype)
        fused = FusedExperts(experts, self.activation, backend.experts, load)
        return lambda rows=slice(None): fused(self.x[rows], self.indices[rows], self.weights[rows])

    def expected(self):
        """Runs every expert on every token, and then picks the chosen ones."""

        def project(which, x):
            return x @ self.matrices[which].float().mT + self.biases[which].float()[:, None]

        x = self.x.float()
        outputs = project(2, self.activation(project(0, x), project(1, x)))
        return (outputs[self.indices, torch.arange(len(x))[:, None]] * self.weights[..., None]).sum(1)


def check_grouped_product(backend, dtype, tolerance, device="cpu"):
    torch.manual_seed(0)
    weights, x = torch.randn(3, 70, 21).to(device, dtype) / 4, torch.randn(19, 3, 25).to(device, dtype)[..., 4:]
    load = partial(load_linear, backend=backend, dtype=dtype)
    matrices = backend.experts.load([[linear_over(weight)] for weight in weights], load)
    expected = torch.einsum("tgi,goi->tgo", x.float(), weights.float())
    got = backend.experts.multiply_groups(matrices, x)
    torch.testing.assert_close(got.float(), expected, atol=tolerance, rtol=tolerance)
