"""Click options from the fields of a settings class."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import click

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.options import build, flag, is_bare, is_list, item_type
from qrotary_bench.planning.mixing.settings import MixSettings
from qrotary_bench.planning.settings import PickSettings

T = TypeVar("T")
Command = Callable[..., Any]

# One config file may serve every command.
CONFIG_KEYS = [
    field.name
    for cls in (CompareSettings, MixSettings, PickSettings, TrainSettings)
    for field in dataclasses.fields(cls)
]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
quiet_flag = click.option("--quiet", is_flag=True, help="Leave out the progress. Notes remain.")


class SettingsCommand(click.Command):
    """Gives an empty value to a flag that may stand bare, and does.

    click's own optional values cannot begin with a dash, and patterns for numbers do.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = [name for option in self.params if _is_optional(option) for name in option.opts]
        words = []
        for word, following in zip(args, [*args[1:], "--"], strict=False):
            alone = following.startswith("--") or following in ctx.help_option_names
            words += [word, ""] if word in bare and alone else [word]
        return super().parse_args(ctx, words)


def settings_flags(cls: Any) -> Callable[[Command], Command]:
    """Values stay text, and None when not given: `options.build` converts and checks them."""

    def decorate(command: Command) -> Command:
        help = "A TOML file of these options. Flags override it."
        command = click.option("--config", metavar="FILE", help=help)(command)
        for field in reversed(dataclasses.fields(cls)):
            names = [flag(field.name), *["--seed"] * (field.name == "seeds"), field.name]
            command = click.option(*names, **_details(field))(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != ()}


def built(cls: type[T], values: dict[str, Any]) -> T:
    return build(cls, given(values), CONFIG_KEYS)


def _details(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind, help, default = item_type(field), field.metadata["help"], field.default
    if kind is bool:
        return {"is_flag": True, "default": None, "help": help}
    if is_bare(field):
        return {"metavar": "[REGEX]", "help": help}
    if default not in (None, ()) and "Default:" not in help:
        help += (
            f" Default: {','.join(map(str, default)) if isinstance(default, tuple) else default}."
        )
    metavar = "|".join(field.metadata["choices"]) or {int: "N", float: "X", str: "TEXT"}[kind]
    metavar += ",..." * is_list(field)
    metavar = f"[{metavar}]" if field.metadata["bare"] else metavar
    return {"metavar": metavar, "multiple": is_list(field), "help": help}


def _is_optional(option: click.Parameter) -> bool:
    return str(option.metavar).startswith("[")
