"""Rank 0 reading any weight, one at a time, while the other ranks do nothing but answer.

So evaluating and exporting are the code of one process, and no rank holds the whole model.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor

from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.machine.processes.ranks import LostRankError, Ranks
from qrotary_bench.rotary.weights.weight import RotaryWeight

T = TypeVar("T")

_DONE = -1


class Server:
    def __init__(self, ranks: Ranks, owners: Mapping[RotaryWeight, int]) -> None:
        self._ranks, self._owners, self._is_open = ranks, owners, False

    def at_first_rank(self, work: Callable[[], T]) -> T | None:
        """Every rank calls it. `work` runs on rank 0, and if it fails they all raise."""
        if self._ranks.rank:
            weights = list(self._owners)
            while (number := self._request(0)) != _DONE:
                self._send(weights[number])
            if failure := self._ranks.gathered(None)[0]:
                raise FailedError(f"Rank 0 has failed ({failure})")
            return None
        self._is_open = True
        try:
            result = work()
        except LostRankError:
            raise
        except Exception as error:
            self._close(one_line(error))
            raise
        finally:
            self._is_open = False
        self._close(None)
        return result

    def fetch(self, weight: RotaryWeight) -> Tensor:
        """Its exact values, on the device."""
        if not self._is_open:
            raise InputError(
                f"{weight.name} is on rank {self._owners[weight]} alone. To have the whole model, "
                "call qr.save_rotary on every rank."
            )
        self._request(list(self._owners).index(weight))
        return self._send(weight)

    def _request(self, number: int) -> int:
        return int(self._ranks.sum(number)[0])

    def _send(self, weight: RotaryWeight) -> Tensor:
        like = weight.parameter
        if weight.is_here:
            values = weight.exact().to(like.device).contiguous()
        else:
            values = like.new_empty(weight.shape)
        self._ranks.start_broadcasts({self._owners[weight]: values})()
        return values

    def _close(self, failure: str | None) -> None:
        self._request(_DONE)
        self._ranks.gathered(failure)
