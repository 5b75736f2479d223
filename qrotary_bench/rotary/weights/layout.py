"""How a Parameter divides into the (out, in) matrices that a backend packs."""

import dataclasses

from torch import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """A 3-D tensor has one part per expert. A 2-D one is whole, or cut every `rows` rows."""

    transposed: bool = False  # Stored as (in, out), like GPT-2's Conv1D.
    rows: int | None = None

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Views, so writing to the parts fills the tensor."""
        if self.transposed:
            tensor = tensor.transpose(-1, -2)
        if tensor.dim() == 3:
            return tensor.unbind()
        return tensor.split(self.rows) if self.rows else (tensor,)
