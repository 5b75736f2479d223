"""Spending a budget of bytes where it lowers the sensitivity most."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    """One matrix under one backend. They sort from the smallest, and then from the most exact."""

    nbytes: int
    sensitivity: float
    backend: str


def allocate(offers: Mapping[str, Sequence[Offer]], budget: float) -> dict[str, Offer]:
    """From each matrix's smallest, take the upgrade that gains most per byte, while any fits.

    That is at least as good as the best choice for a budget that is one upgrade smaller.
    """
    chosen = {name: min(own) for name, own in offers.items()}
    left = budget - sum(offer.nbytes for offer in chosen.values())
    queue: list[tuple[float, str, Offer, Offer]] = []

    def propose(name: str) -> None:
        now = chosen[name]
        for offer in offers[name]:
            if offer.nbytes > now.nbytes and offer.sensitivity < now.sensitivity:
                slope = (offer.sensitivity - now.sensitivity) / (offer.nbytes - now.nbytes)
                heapq.heappush(queue, (slope, name, offer, now))

    for name in offers:
        propose(name)
    while queue:
        _, name, offer, before = heapq.heappop(queue)
        if chosen[name] == before and offer.nbytes - before.nbytes <= left:
            chosen[name], left = offer, left - (offer.nbytes - before.nbytes)
            propose(name)
    return chosen
