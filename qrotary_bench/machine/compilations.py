"""How often this process has compiled something, so that a timer can tell when that happened."""

import sys

KERNELS: set[object] = set()  # Every compiled Triton kernel that we have launched.
FAILURES: list[str] = []  # An attempt that failed has taken its time too.


def count() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return (
        len(KERNELS) + len(FAILURES) + (dynamo.counters["stats"]["unique_graphs"] if dynamo else 0)
    )
