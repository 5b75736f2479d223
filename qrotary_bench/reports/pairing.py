"""Whether two runs trained alike, so that their losses can be paired or one can resume."""

from collections.abc import Collection

from qrotary_bench.reports.records import RunIdentity

# Settings that need not be equal for losses to pair. The digests stand for the model and the data.
_FREE = {"model", "data", "eval_data", "engine", "device", "seeds", "encoding", "trust_remote_code"}
_FREE |= {"revision", "task", "text_column", "prompt_column", "answer_column", "messages_column"}


def pairing_differences(
    a: RunIdentity, b: RunIdentity, strict: bool = False, ignored: Collection[str] = ()
) -> list[str]:
    """Return why two runs cannot be paired or, if `strict`, cannot share a folder."""
    if a.is_custom_task != b.is_custom_task:
        return ["the task"]
    if not a.is_custom_task:
        parts = ["model"] * (a.model.digest != b.model.digest)
        parts += ["data"] * (a.data.digest != b.data.digest)
        configs = {a.model.config_digest, b.model.config_digest} - {None}
        parts += ["the model's config"] * (len(configs) > 1 and "model" not in parts)
    elif a.data.by_seed.keys().isdisjoint(b.data.by_seed):
        parts = ["every seed, so that nothing shows their task to be the same"]
    else:
        task, train = _task_changes(a, b)
        parts = ["the task"] * task + ["the training batches"] * train
    return parts + _setting_differences(a, b, strict, ignored)


def _setting_differences(
    a: RunIdentity, b: RunIdentity, strict: bool, ignored: Collection[str]
) -> list[str]:
    free = {*ignored, *(_FREE - {"engine", "device", "seeds"} if strict else _FREE)}
    pairs = ((key, value, b.settings.get(key, value)) for key, value in a.settings.items())
    return [f"{key} ({x} and {y})" for key, x, y in pairs if x != y and key not in free]


def _task_changes(a: RunIdentity, b: RunIdentity) -> tuple[bool, bool]:
    """Return whether a custom task, and whether its training batches, differ on any common seed."""
    pairs = [(x, b.data.by_seed.get(seed, x)) for seed, x in a.data.by_seed.items()]
    return any(x.task != y.task for x, y in pairs), any(x.train != y.train for x, y in pairs)


def has_changed_task(record: RunIdentity, current: RunIdentity) -> bool:
    """Return whether a custom task has changed. Other settings alone read other batches too."""
    task, train = _task_changes(record, current)
    return task or (train and not _setting_differences(record, current, True, ["seeds"]))
