"""What a sharded model refuses, and how its Hugging Face methods are patched."""

import functools
from typing import Any, NoReturn

from torch import nn

from qrotary_bench.errors import InputError


def check_shardable(model: nn.Module) -> None:
    """Raise unless every rank will run the same blocks, in the same order."""
    for path, module in model.named_modules():
        if getattr(module, "layerdrop", 0) and list(module.children()):
            raise InputError(
                f"{path} skips blocks at random (layerdrop), so the ranks would wait for different "
                "ones. Set layerdrop to 0 in the model's config, or do not shard."
            )


def guard_methods(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = functools.partial(refuse_whole, "save_pretrained")
    if hasattr(model, "generate"):  # A rank that has finished must go on serving its shard.
        model.generate = functools.partial(type(model).generate, model, synced_gpus=True)


def refuse_whole(what: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(
        f"{what} needs the whole model, and each rank has only its shard. Call "
        "qr.save_rotary(model, folder) on every rank."
    )
