"""`save_pretrained` into a folder that held a model before.

transformers leaves the earlier model's adapter, and its weights under any other name. Loaders
would apply that adapter to the new weights, or take the old weights in their place.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qrotary_bench.rotary.model import RotaryModel

# What is done before and after a module is saved to a folder.
Around = Callable[[Any, Path], contextlib.AbstractContextManager[None]]

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_OLDER_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def guard_saving(rotary: RotaryModel, around: Around | None = None) -> None:
    """Until the rotation is unwrapped. A sharded model refuses `save_pretrained` altogether."""
    for module in () if rotary.shard else rotary.model.modules():
        if hasattr(type(module), "save_pretrained"):
            own = vars(module).get("save_pretrained")
            vars(module)["save_pretrained"] = functools.partial(_save, module, own, around)
            rotary._undo.callback(_put_back, module, own)


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[None]:
    """If weights are written meanwhile, nothing of an earlier model stays where loaders look."""
    before = {name: _stamp(folder / name) for name in (*_WEIGHTS, *_OLDER_WEIGHTS, *ADAPTER_FILES)}
    yield
    same = [name for name, stamp in before.items() if stamp == _stamp(folder / name)]
    if set(_WEIGHTS) <= set(same):
        return
    for name in filter(before.get, same):
        if name in _WEIGHTS:
            (folder / name).unlink()
        else:
            (folder / name).replace(folder / f"old-{name}.bak")
            cause = f"{folder / name} belongs to the model that was there before"
            warnings.warn(f"{cause}, and is now old-{name}.bak.", stacklevel=4)


def _save(
    module: Any,
    own: Callable[..., Any] | None,
    around: Around | None,
    save_directory: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    save, folder = (
        own or functools.partial(type(module).save_pretrained, module),
        Path(save_directory),
    )
    with contextlib.ExitStack() as stack:
        if args[0] if args else kwargs.get("is_main_process", True):
            stack.enter_context(around(module, folder) if around else contextlib.nullcontext())
            stack.enter_context(replacing_model(folder))
        return save(save_directory, *args, **kwargs)


def _put_back(module: Any, own: Callable[..., Any] | None) -> None:
    vars(module).pop("save_pretrained", None)
    vars(module).update({"save_pretrained": own} if own else {})


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None
