"""Rank 0 reading any weight, one at a time, while the other ranks do nothing but answer.

So evaluating and exporting are the code of one process, and no rank holds the whole model.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qrotary_bench.backends.packed import Packed
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import LostRankError, Ranks
from qrotary_bench.rotary.weights.weight import RotaryWeight

T = TypeVar("T")

_DONE = -1
_ATTRIBUTE = "_shard_server"


class Server:
    def __init__(self, ranks: Ranks, owners: Mapping[RotaryWeight, int]) -> None:
        self._ranks, self._owners, self._is_open = ranks, owners, False

    def at_first_rank(self, work: Callable[[], T]) -> T | None:
        """Run `work` on rank 0. Every rank must call this, and all raise if `work` fails."""
        if self._ranks.rank == 0:
            return self._ranks.run_on_all(functools.partial(self._asking, work))
        weights = list(self._owners)
        while (number := self._request(0)) != _DONE:
            quantized, index = divmod(number, len(weights))
            (self._send_quantized if quantized else self._send)(weights[index])
        return self._ranks.run_on_all(lambda: None)

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def fetch(self, weight: RotaryWeight) -> Tensor:
        """Get a weight's exact values from its owner, onto the device."""
        if not self._is_open:
            raise InputError(
                f"{weight.name} is on rank {self._owners[weight]} alone. To have the whole model, "
                "call qr.save_rotary on every rank."
            )
        self._request(list(self._owners).index(weight))
        return self._send(weight)

    def fetch_quantized(self, weight: RotaryWeight) -> tuple[list[Packed], Tensor | None]:
        """Get a weight's `last_quantized` from its owner, onto the CPU."""
        self._request(len(self._owners) + list(self._owners).index(weight))
        return self._send_quantized(weight)

    def _send_quantized(self, weight: RotaryWeight) -> tuple[list[Packed], Tensor | None]:
        own = (
            tree_map_only(Tensor, Tensor.cpu, weight.last_quantized()) if weight.is_local else None
        )
        return self._ranks.all_gather_object(own)[self._owners[weight]]

    def _request(self, number: int) -> int:
        return int(self._ranks.all_reduce_sum(number)[0])

    def _send(self, weight: RotaryWeight) -> Tensor:
        like = weight.parameter
        if weight.is_local:
            values = weight.exact().to(like.device).contiguous()
        else:
            values = like.new_empty(weight.shape)
        self._ranks.start_broadcasts({self._owners[weight]: values})()
        return values

    def _asking(self, work: Callable[[], T]) -> T:
        self._is_open = True
        try:
            result = work()
        except Exception as error:
            if not isinstance(error, LostRankError):
                self._request(_DONE)
            raise
        finally:
            self._is_open = False
        self._request(_DONE)
        return result


def at_first_rank(model: nn.Module, work: Callable[[], T]) -> T | None:
    """Do `work`, which reads the model's weights. If the model is sharded, only rank 0 does."""
    server: Server | None = vars(model).get(_ATTRIBUTE)
    return server.at_first_rank(work) if server else work()
