"""Writing the batches that the runs will use, and setting some apart for a sweep of rates."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from qrotary_bench.errors import InputError
from qrotary_bench.training.tasks.own.batches import Entry, write_batch
from qrotary_bench.training.tasks.own.objects.fingerprint import fingerprint
from qrotary_bench.training.tasks.own.user_code import user_code

_MOST_HELD_OUT = 10_000
# Under a time budget nobody knows how many are needed. A run ends when it has had these.
_MOST_TIMED, _MOST_TIMED_BYTES = 20_000, 2**32


class Splits(NamedTuple):
    entries: dict[str, list[Entry]]
    digests: dict[str, list[str]]
    unread: bool  # Whether a time budget's limits left batches of `train` out.


def write_splits(
    train: Iterable[Any], heldout: Iterable[Any], folder: Path, wanted: int | None, sweeps: bool
) -> Splits:
    """`wanted` is None under a time budget. Validation takes the batches after the wanted ones.

    If `train` has too few for that, a sweep takes its last tenth.
    """
    held = _written(heldout, folder, "heldout", _MOST_HELD_OUT + 1)
    if len(held) > _MOST_HELD_OUT:
        raise InputError(
            f"The task's heldout has over {_MOST_HELD_OUT:,} batches, and every run evaluates all "
            "of them several times. Give fewer."
        )
    count, most_bytes = (wanted, None) if wanted else (_MOST_TIMED, _MOST_TIMED_BYTES)
    read = _written(train, folder, "train", count + len(held), most_bytes)
    end = min(count, len(read) - sweeps * min(len(held), max(1, len(read) // 10))) or len(read)
    used, spare = read[:end], read[end:]
    if sweeps:  # A list that repeats its batches must not train on those that choose the rate.
        apart = {digest for _, digest in spare}
        used = [pair for pair in used if pair[1] not in apart] or used
    trained = {digest for _, digest in used}
    validation = [pair for pair in spare if pair[1] not in trained]
    splits = {"train": used, "heldout": held, "validation": validation}
    return Splits(
        {name: [entry for entry, _ in pairs] for name, pairs in splits.items()},
        {name: [digest for _, digest in pairs] for name, pairs in splits.items()},
        not wanted and (len(read) > count or sum(e.nbytes for e, _ in read) > _MOST_TIMED_BYTES),
    )


def _written(
    batches: Iterable[Any], folder: Path, name: str, count: int, most_bytes: int | None = None
) -> list[tuple[Entry, str]]:
    found, nbytes = [], 0
    for index, batch in enumerate(itertools.islice(drawn(batches, name), count)):
        entry = write_batch(batch, folder / f"{name}-{index}")
        if not entry.examples:
            raise InputError(f"Batch {index} of the task's {name} holds no example. Leave it out.")
        found.append((entry, fingerprint(batch)))
        nbytes += entry.nbytes
        if most_bytes and nbytes > most_bytes:
            break
    return found


def drawn(batches: Iterable[Any], name: str) -> Any:
    """A generator or a data loader runs the user's code as it is read."""
    with user_code(f"Reading the task's {name}"):
        empty = True
        for batch in batches:
            empty = False
            yield batch
    if empty:
        raise InputError(
            f"The task's {name} holds no batch. Give at least one, and make any generator anew "
            "each time that the task's function is called."
        )
