"""The device mesh, and moving between a whole tensor and this rank's rows of it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from qrotary_bench.machine.distributed import Ranks, detect_lost_rank, local


class Mesh:
    """Each `size` consecutive ranks share one copy of the model. All must make the same calls."""

    def __init__(self, ranks: Ranks, size: int) -> None:
        self.ranks, self.size, kind = ranks, size, ranks.device.type
        if kind == "cuda":  # FSDP2 takes the current GPU.
            torch.cuda.set_device(ranks.device)
        # `init_device_mesh` would give its groups a timeout other than the user's.
        groups: Any = dist.group.WORLD
        grid, names = torch.arange(ranks.world_size), ["shard"]
        if size < ranks.world_size:
            grid, names = grid.view(-1, size), ["replicate", "shard"]
            groups = [ranks.new_subgroup(members.tolist()) for members in (grid.T, grid)]
        self.devices = DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=tuple(names))
        self._placements = [Replicate(), Shard(0)][-len(names) :]

    def num_rows(self, total: int) -> int:
        """Return the rows of the first rank, to which FSDP2 pads those of the others."""
        return -(-total // self.size)

    def rows(self, whole: Tensor) -> Tensor:
        whole = torch.atleast_1d(whole)  # FSDP2 takes no scalar.
        count, index = self.num_rows(len(whole)), self.ranks.rank % self.size
        return whole[index * count : (index + 1) * count]

    def shard(self, whole: Tensor) -> DTensor:
        """Wrap this rank's rows of a tensor that every rank has. A placeholder stays one value."""
        rows = self.rows(whole).clone() if whole.is_contiguous() else self.rows(whole)
        like = torch.atleast_1d(torch.empty(whole.shape, device="meta"))
        layout: Any = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(rows, self.devices, self._placements, **layout)

    def scatter(self, whole: Tensor) -> DTensor:
        """Shard rank 0's values. The other ranks' tensors need only have the same shape."""
        with detect_lost_rank():
            return distribute_tensor(whole, self.devices, self._placements)

    def whole(self, sharded: Any) -> Tensor:
        with detect_lost_rank():
            return local(with_rows(sharded, local(sharded).to(self.ranks.device)).full_tensor())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mesh":
        return self


def with_rows(like: Any, rows: Tensor) -> DTensor:
    """Return `like` with other local values. `from_local` would move host ones to the GPU."""
    return DTensor(rows, like._spec, requires_grad=False)
