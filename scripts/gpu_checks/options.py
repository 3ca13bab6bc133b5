"""What one run of the check measures, and at which sizes."""

from typing import NamedTuple

import msgspec


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int


class Sizes(NamedTuple):
    target: Shape
    drafter: Shape
    draft_vocab: int  # the tokens that a drafter proposes
    context: int  # on average over a request's decoding steps
    output_tokens: int
    batch: int  # the larger number of concurrent requests; the smaller is 1
    repeats: int
    arrivals: int  # requests in one run with Poisson arrivals


_FULL = Sizes(
    target=Shape(36, 4096, 12288, 32, 8, 128, 151_936),  # Qwen3-8B
    drafter=Shape(28, 1024, 3072, 16, 8, 128, 151_936),  # Qwen3-0.6B
    draft_vocab=32_000,
    context=2000,
    output_tokens=384,
    batch=64,
    repeats=2,
    arrivals=128,
)
_REHEARSAL = Sizes(Shape(6, 64, 64, 4, 2, 16, 1024), Shape(2, 64, 64, 4, 2, 16, 1024), 200, 96, 48, 4, 1, 6)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    rehearsal: bool
    gpus: int
    models_folder: str
    acceptance: float
    model: str | None = None  # these three are real checkpoints, used instead of random ones
    draft_model: str | None = None
    head: str | None = None
    tritonserver: str | None = None
    peers: dict[str, str] = {}
    request_rates: list[float] = []

    @property
    def sizes(self) -> Sizes:
        return _REHEARSAL if self.rehearsal else _FULL

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda:0"

    def describe_models(self) -> str:
        if self.model:
            return ", ".join(filter(None, (self.model, self.draft_model, self.head)))
        shapes = "tiny shapes" if self.rehearsal else "Qwen3-8B's shapes"
        return f"random bfloat16 weights in {shapes}, with an imposed acceptance rate of {self.acceptance:g}"
