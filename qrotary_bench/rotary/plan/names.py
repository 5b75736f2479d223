"""A plan by its Parameters' names, as a backend map is matched against it."""

from torch import nn

from qrotary_bench.backends.maps.globs import ModelNames
from qrotary_bench.rotary.plan.parameters import Plan


def model_names(model: nn.Module, plan: Plan) -> ModelNames:
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    unpacked = {tensor.name: tensor.reason for tensor in plan.dense}
    return ModelNames({names[0]: names for names in aliases.values()}, unpacked)
