"""Options declared once. The flag, the config key and the Python argument all come from a field."""

import dataclasses
import math
import os
import re
import shlex
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.text_files import read_text

T = TypeVar("T")

_SUFFIX_EXPONENTS = {"": 0, "k": 3, "m": 6, "b": 9}
# Each group lists alternatives. `name=value` matches the option only when it has that value.
_MUTUALLY_EXCLUSIVE = (
    (["epochs"], ["steps"], ["time_budget"]),
    (["active_blocks"], ["active_params"]),
    (["text_column"], ["prompt_column", "answer_column"], ["messages_column"]),
    (["device"], ["devices"]),
    (["device=cpu"], ["gpu"]),
    (["model"], ["task"]),
    (["adapter_rank=0"], ["adapter_lr", "adapter_alpha", "adapter_dropout", "adapter_targets"]),
    (["adapter_rank=0"], ["active_blocks=0"]),
    (["active_blocks=0"], ["embeddings=rotate", "active_precision=fp8"]),
)


def option(
    default: Any,
    help: str,
    *,
    choices: Iterable[str] = (),
    minimum: float = 1,
    maximum: float = math.inf,
    recorded: bool = True,
    read: Callable[[Any], Any] | None = None,
    bare: bool = False,
    replaces: Iterable[str] = (),
) -> Any:
    """Declare an option as a dataclass field.

    The bounds apply to integers. A float must be above 0, or at least 0 if `minimum` is 0. Set
    `recorded` to False for an option that only selects runs, or where and when to write. `read`
    preprocesses the raw value, and for a list also does the splitting. The flag of a `bare` list
    may be given without a value, and `read` then gets an empty string. It is an error to combine an
    option with one that it `replaces`.
    """
    bounds = {"minimum": minimum, "maximum": maximum}
    metadata = {"help": help, "choices": tuple(choices), "recorded": recorded, **bounds}
    metadata.update(read=read, bare=bare, replaces=tuple(replaces))
    return dataclasses.field(default=default, metadata=metadata)


def reuse_option(cls: Any, name: str) -> Any:
    """Redeclare an option of `cls`, for a command that takes only some of its options."""
    (field,) = (field for field in dataclasses.fields(cls) if field.name == name)
    return dataclasses.field(default=field.default, metadata=field.metadata)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_flags(values: dict[str, Any]) -> list[str]:
    """Return the command line that sets `values`, as one string for each flag and its value."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(flag_name(name))
        elif value is not None and value is not False and value not in ([], ()):
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words.append(f"{flag_name(name)} {shlex.quote(text)}")
    return words


def shared_fields(settings: Any, cls: Any) -> dict[str, Any]:
    """Return the values of `settings` for which `cls` has a field."""
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: getattr(settings, name) for name in names if hasattr(settings, name)}


def recorded_values(settings: Any) -> dict[str, Any]:
    """Return the options that can change a result, as a flat dict of JSON values."""
    names = [field.name for field in dataclasses.fields(settings) if field.metadata["recorded"]]
    values = {name: getattr(settings, name) for name in names}
    values = {name: str(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def item_type(field: dataclasses.Field[Any]) -> Any:
    """Return the type of one value, whether the field is a scalar, a tuple or optional."""
    wrapped = isinstance(field.type, types.UnionType | types.GenericAlias)
    return typing.get_args(field.type)[0] if wrapped else field.type


def is_list(field: dataclasses.Field[Any]) -> bool:
    return typing.get_origin(field.type) is tuple


def is_switch_or_string(field: dataclasses.Field[Any]) -> bool:
    """Return whether the option is an on/off switch that can also take a string."""
    return field.type == str | bool


def build_settings(cls: type[T], given: Mapping[str, Any], known: Iterable[str] = ()) -> T:
    """Build the settings class `cls` from arguments, which override the TOML file in `config`.

    The file may also contain the `known` keys, so that one file can serve several commands.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    given = {name: value for name, value in given.items() if value is not None}
    config = given.pop("config", None)
    for name in given:
        check_choice("option", name, fields)
    stored = _read_config(Path(config), list({**fields, **dict.fromkeys(known)})) if config else {}
    if "seed" in stored:  # As --seed stands for --seeds.
        stored.setdefault("seeds", stored["seed"])
    for name in _overridden_keys(stored, given, fields):
        stored.pop(name, None)
    values = {name: value for name, value in {**stored, **given}.items() if name in fields}
    if "task" in stored and "task" not in fields:  # Ignoring it would train another model.
        raise InputError(f"{config} names a task, which only compare takes. Give another file.")
    for name in values:
        others = fields[name].metadata.get("replaces", ())
        if unused := [
            flag_name(other) for other in others if values.get(other, False) is not False
        ]:
            raise InputError(
                f"{', '.join(unused)} cannot apply with {flag_name(name)}, which supplies the "
                f"model, the batches and the loss itself. Drop {'them' if unused[1:] else 'it'}."
            )
    return cls(**{name: _coerce(fields[name], value) for name, value in values.items()})


def _overridden_keys(
    stored: Mapping[str, Any], given: Mapping[str, Any], fields: Mapping[str, Any]
) -> list[str]:
    """Return the config file's keys that conflict with the arguments, or would make one useless."""
    names = [n.removeprefix("no_") if n.startswith("no_") else f"no_{n}" for n in given]
    names += [other for n in given for other in fields[n].metadata.get("replaces", ())]
    for group in _MUTUALLY_EXCLUSIVE:
        chosen = [choice for choice in group if any(_is_set(given, term) for term in choice)]
        losing = (term for choice in group if chosen and choice not in chosen for term in choice)
        names += [term.partition("=")[0] for term in losing if _is_set(stored, term)]
    if "model" in given and str(given["model"]) != stored.get("model", str(given["model"])):
        names.append("revision")  # The revision belongs to the file's model.
    if "lr" in given and _is_set({**stored, **given}, "active_blocks=0"):
        names += ["adapter_lr"] * ("active_blocks" not in names)  # Both then apply to LoRA.
    return names


def _is_set(values: Mapping[str, Any], term: str) -> bool:
    name, _, value = term.partition("=")
    return name in values and value in ("", str(values[name]).strip().lower())


def _read_config(path: Path, names: list[str]) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines such as steps = 30."
        ) from error
    values = {}
    for key, value in table.items():
        name = re.sub(r"[\s-]+", "_", key.strip("- ").lower())
        check_choice(f"key in {path}:", name, names)
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        values[name] = value
    return values


def _coerce(field: dataclasses.Field[Any], value: Any) -> Any:
    read = field.metadata["read"]
    if not is_list(field):
        return _parse(field, read(value) if read else value)
    return tuple(_parse(field, item) for item in (read or split_list)(value) if str(item).strip())


def split_list(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [i for part in parts for i in (part.split(",") if isinstance(part, str) else [part])]


def _parse(field: dataclasses.Field[Any], value: Any) -> Any:
    kind, name, text = item_type(field), flag_name(field.name), str(value).strip()
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return text.lower() == "true"
    if is_switch_or_string(field) and isinstance(value, bool | str):
        return value if value != "" else True  # Not stripped: a pattern's spaces count.
    if kind not in (str, int, float) and isinstance(value, kind):  # `read` has parsed it.
        return value
    if kind not in (int, float):
        is_text = isinstance(value, str | os.PathLike) or type(value).__module__ == "torch"
        if kind is not str or not is_text:
            raise InputError(f"{name} takes a name or a path, not {type(value).__name__}.")
        if choices := field.metadata["choices"]:
            text = text.lower().removeprefix("torch.")
            text = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(text, text)
            check_choice(name, text, choices)
        return text
    match = re.fullmatch(r"([-+]?[\d_]*\.?\d+(?:e[-+]?\d+)?)([kmb]?)", text.lower())
    number = _parse_number(match[1].replace("_", ""), match[2]) if match else math.nan
    if kind is float:
        zero = field.metadata["minimum"] == 0
        if not (0 < number < math.inf or (zero and number == 0)) or (match and match[2]):
            bound = "of at least" if zero else "above"
            raise InputError(f"{name} must be a number {bound} 0, not {value!r}.")
        return number
    if not number.is_integer() or number < field.metadata["minimum"]:
        minimum = field.metadata["minimum"]
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if number > field.metadata["maximum"]:
        maximum = field.metadata["maximum"]
        raise InputError(f"{name} may be at most {maximum:,}, not {value!r}.")
    return int(number)


def _parse_number(digits: str, suffix: str) -> float:
    """Apply the suffix k, m or b in decimal, as 4.1 * 1e6 is not an integer in floating point."""
    mantissa, _, exponent = digits.partition("e")
    return float(f"{mantissa}e{int(exponent[:9] or 0) + _SUFFIX_EXPONENTS[suffix]}")
