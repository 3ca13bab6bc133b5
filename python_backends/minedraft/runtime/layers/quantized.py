"""An embedding table that is quantised, or that shares a packed output head's memory."""

from typing import Any, Protocol

from torch import Tensor, nn


class Table(Protocol):
    def rows(self, indices: Tensor) -> Tensor:
        """Returns the listed rows in float32, [..., columns]."""


class QuantizedEmbedding(nn.Embedding):
    """Looks rows up in `matrix`. Its `weight` is empty, and gives only the dtype."""

    matrix: Table

    def forward(self, tokens: Tensor) -> Tensor:
        return self.matrix.rows(tokens).to(self.weight.dtype)


def replace_embedding_table(embedding: Any, matrix: Table) -> None:
    """Makes an `nn.Embedding` read `matrix`, in place. A subclass keeps its own forward, which may scale the rows."""
    original = type(embedding)
    bases = (QuantizedEmbedding,) if original is nn.Embedding else (original, QuantizedEmbedding)
    embedding.__class__ = type(original.__name__, bases, {})
    embedding.matrix = matrix
    embedding.weight = nn.Parameter(embedding.weight.new_empty(0, embedding.embedding_dim), requires_grad=False)
