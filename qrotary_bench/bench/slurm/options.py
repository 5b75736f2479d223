"""The value of `--slurm`: submitit's parameters, and sbatch's options. This imports neither."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qrotary_bench.errors import InputError, check_choice

_KEY = r"[A-Za-z][\w-]*"
_EXAMPLE = "partition=gpu,gpus_per_node=1,timeout_min=60"
# submitit's names for what sbatch calls otherwise.
_SBATCH_NAMES = {"name": "job_name", "timeout_min": "time", "mem_gb": "mem"}
_SBATCH_NAMES |= {"tasks_per_node": "ntasks_per_node"}
_ONE_PROCESS = ("nodes", "ntasks", "ntasks_per_node")
_FREE_TEXT = ("setup", "comment", "export", "extra")
_SWITCHES = "exclusive|contiguous|hold|overcommit|oversubscribe|requeue|no[-_]requeue"
# Another option inside a value. sbatch does not check every value, so it could be lost unnoticed.
_SWALLOWED = re.compile(rf"[\s,;](--\w\S*|(?<!,){_KEY}\s*=\S*|(?:{_SWITCHES})(?![^\s,]))")
_REFUSED = {
    "array": "the runs make the array. To limit it, give array_parallelism",
    "output error stderr_to_stdout open_mode": "the command reads the jobs' logs",
    "requeue": "runs that share a job must share a machine. Repeat the command instead",
    "signal signal_delay_s": "a job keeps each finished phase without a warning",
    "clusters": "the jobs are followed on this cluster only. Submit from the other one",
    "chdir": "the jobs run in the command's folder",
    "wait wrap parsable quiet test_only help usage version use_srun srun_args teardown": (
        "the command starts and follows the jobs itself"
    ),
    "additional_parameters": "any key that submitit lacks is passed to sbatch as it is",
}


def read_pairs(given: Any) -> list[str]:
    """Read the option as `KEY=VALUE` strings. A comma splits only where another key follows it."""
    if given is False or given in ((), []):
        return []
    if isinstance(given, Mapping):
        pairs = [f"{key}={_as_text(key, value)}" for key, value in given.items()]
    else:
        parts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        texts = [str(part) for part in parts if part is not True]
        pairs = [pair for text in texts for pair in _split(text)]
    return [pair for pair in pairs if pair.strip()] or ["cluster=slurm"]


def _split(text: str) -> list[str]:
    pairs: list[str] = []
    for part in re.split(rf",(?=\s*{_KEY}\s*=)", text):
        takes_variables = pairs and re.match(r"\s*(slurm_)?(export|setup)\s*=", pairs[-1])
        if takes_variables and part.partition("=")[0].isupper():  # As in export=ALL,HF_HOME=/x.
            pairs[-1] += f",{part}"
        else:
            pairs.append(part)
    return pairs


def _as_text(key: object, value: object) -> str:
    if isinstance(value, list | tuple):
        return (" && " if str(key).endswith("setup") else ",").join(map(str, value))
    return "" if value is None else str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobOptions:
    is_local: bool  # submitit's local executor, which runs the jobs as processes of this machine.
    sbatch: dict[str, str | bool]  # By sbatch's long names, with underscores.
    setup: list[str]  # Shell commands to run first.
    array_parallelism: int | None

    @classmethod
    def parse(cls, pairs: Sequence[str]) -> "JobOptions":
        values: dict[str, str] = {}
        for pair in pairs:
            if not (match := re.fullmatch(rf"({_KEY})\s*=\s*(\S.*)", pair.strip())):
                raise InputError(
                    f"Write --slurm as KEY=VALUE,... such as {_EXAMPLE}, not {pair!r}. An option "
                    "of sbatch that has no value takes true, as in exclusive=true."
                )
            key = match[1].replace("-", "_").removeprefix("slurm_")
            if key not in _FREE_TEXT and (other := _SWALLOWED.search(match[2])):
                raise InputError(
                    f"--slurm would take {other[1]!r} as part of {key}. Put a comma before each "
                    "KEY=VALUE, with no dashes, as in account=lab,exclusive=true."
                )
            name, value = _SBATCH_NAMES.get(key, key), _sbatch_value(key, match[2])
            if values.setdefault(name, value) != value:
                raise InputError(f"--slurm sets {name} to {values[name]} and {value}. Keep one.")
        cluster, setup = values.pop("cluster", "slurm"), values.pop("setup", None)
        check_choice("cluster in --slurm", cluster, ("slurm", "local"))
        limit = values.pop("array_parallelism", None)
        sbatch: dict[str, str | bool] = {
            name: True if value.lower() == "true" else value
            for name, value in values.items()
            if value.lower() != "false"
        }
        if "no_requeue" in values.keys() - sbatch.keys():
            sbatch["requeue"] = True
        _refuse_reserved(sbatch)
        options = cls(
            is_local=cluster == "local",
            sbatch=sbatch,
            setup=[setup] if setup else [],
            array_parallelism=math.ceil(_number("array_parallelism", limit)) if limit else None,
        )
        if options.is_local:
            unused = sbatch.keys() - {"time", "gpus_per_node"}
            unused |= {name for name in ("setup", "array_parallelism") if getattr(options, name)}
            if unused:
                raise InputError(
                    f"--slurm cluster=local cannot apply {', '.join(sorted(unused))}. It takes "
                    "only timeout_min and gpus_per_node."
                )
            for name, given in sbatch.items():
                _number(name, str(given))
        return options

    @property
    def asks_for_gpus(self) -> bool:
        counts = [str(v) for name, v in self.sbatch.items() if re.match("gpus($|_per_)", name)]
        counts += re.findall(r"gpu[^,]*", str(self.sbatch.get("gres", "")))
        return any(count.rpartition(":")[2] != "0" for count in counts)


def _sbatch_value(key: str, text: str) -> str:
    if key == "mem_gb":
        return f"{math.ceil(1024 * _number(key, text))}M"
    return str(math.ceil(_number(key, text))) if key == "timeout_min" else text


def _number(key: str, text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text) or not (float(text) or key == "gpus_per_node"):
        raise InputError(f"{key} in --slurm must be a number above 0, not {text!r}.")
    return float(text)


def _refuse_reserved(sbatch: Mapping[str, str | bool]) -> None:
    for names, reason in _REFUSED.items():
        for name in sbatch.keys() & names.split():
            raise InputError(f"--slurm cannot take {name}: {reason}.")
    for name in _ONE_PROCESS:
        if sbatch.get(name, "1") != "1":
            raise InputError(
                f"--slurm cannot take {name}={sbatch[name]}: each job is one task on one machine, "
                "and the array spreads over machines by itself. For more cores, give cpus_per_task."
            )
