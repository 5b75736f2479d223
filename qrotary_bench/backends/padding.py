"""Zero padding for GEMMs that take only some sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    """A contiguous `matrix` grown to the given multiples; the same tensor if it is so already."""
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    matrix = F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
    return matrix if matrix.is_contiguous() else matrix.clone(memory_format=torch.contiguous_format)


def cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """The top left corner, with storage of its own so that the padding is freed."""
    if matrix.shape == (rows, columns):
        return matrix
    corner = matrix.narrow(0, 0, rows).narrow(1, 0, columns)
    return corner.clone(memory_format=torch.contiguous_format)
