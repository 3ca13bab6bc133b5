"""The runtime's operations on the GPU kernels. They are torch operators, so on the meta device they give shapes."""

from torch import Tensor

from minedraft.runtime.gpu import attention, picking
from minedraft.runtime.kernels import Kernels, token_rows
from minedraft.runtime.layout import Layout
from minedraft.runtime.pages import Pages


class GpuKernels(Kernels):
    description = "Triton kernels"
    keys_by_slot = True
    static = True

    def store(self, pages: Pages, layout: Layout, keys: Tensor, values: Tensor) -> None:
        places = layout.positions, layout.owners, layout.tables
        attention.store(token_rows(keys), token_rows(values), pages.keys, pages.values, *places)

    def attend(
        self,
        pages: Pages,
        layout: Layout,
        queries: Tensor,
        scale: float,
        softcap: float = 0.0,
        bounds: Tensor | None = None,
    ) -> Tensor:
        places = layout.positions, bounds, layout.owners, layout.starts, layout.tables
        rows = token_rows(queries).to(pages.keys.dtype)
        mixed: Tensor = attention.attend(rows, pages.keys, pages.values, *places, pages.window, scale, float(softcap))
        return mixed.view(queries.shape).to(queries.dtype)

    def pick(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        picked: tuple[Tensor, Tensor] = picking.pick(scores, keys)
        return picked
