"""The backend that keeps a quantized checkpoint's own codes, which is the default for one."""

import collections
import contextlib
import copy
import re
from collections.abc import Sequence
from typing import Any

from qrotary_bench.backends.spec import Spec, read_spec
from qrotary_bench.errors import InputError
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.rotary.plan import make_plan
from qrotary_bench.rotary.schedule import RotationSettings

# By a dtype's name in safetensors or in torch.
_FLOATS = {"F32": "dense", "torch.float32": "dense", "F16": "fp16", "torch.float16": "fp16"}


def own_backend(
    model: ModelChoice, settings: RotationSettings, weights: PretrainedWeights | None = None
) -> Spec | None:
    """Return the backend or map that quantizes no matrix again, or None for a plain model.

    A matrix that the checkpoint leaves unquantized keeps the checkpoint's dtype. So does, in 16
    bits, one whose format we lack. Until the weights are there, the config alone decides.
    """
    if model.scheme is None:
        return None
    if weights is None and model.pretrained and model.folder:
        with contextlib.suppress(InputError):  # Loading them reports the cause.
            weights = PretrainedWeights(model.folder, trust_remote_code=model.trust_remote_code)
    empty = build_empty_model(
        copy.deepcopy(model.config), trust_remote_code=model.trust_remote_code
    )
    formats, sizes = dict[str, str](), collections.Counter[str]()
    # The embedding and the head, if they are to be quantized, then take the commonest format.
    plan = make_plan(
        empty, RotationSettings(blocks=settings.blocks, skip=settings.skip, train=settings.train)
    )
    for parameter, name in plan.quantized.items():
        own: Sequence[str] | None
        if weights:
            own, dtype = weights.own_formats(name), weights.stored_dtype(name)
        else:
            own = model.scheme.expected_formats(name.rpartition(".")[0], parameter.dim() == 3)
            dtype = str(model.scheme.dtype)
        floats = _FLOATS.get(dtype, "bf16")
        formats[name] = floats if own is None else next(iter(own), floats.replace("dense", "bf16"))
        sizes[formats[name]] += parameter.numel()
    return _as_spec(formats, max(sizes, key=sizes.__getitem__, default="bf16"))


def named_own_backend(options: Any) -> Spec | None:
    """Return `own_backend` for a run's settings. Except in a dry run, that may download weights."""
    arguments = options.model, options.trust_remote_code
    model = ModelChoice.find(*arguments, weights=False, revision=options.revision)
    if model.scheme and not options.dry_run:
        model = ModelChoice.find(*arguments, revision=options.revision)
    return own_backend(model, RotationSettings(skip=options.skip))


def _as_spec(formats: dict[str, str], usual: str) -> Spec:
    """Write the formats as a short map, with one glob for a layer that is alike in all blocks."""
    alike = collections.defaultdict(list)
    for name in formats:
        alike[re.sub(r"(?<![^.])\d+(?=\.)", "*", name)].append(name)
    entries = {}
    for glob, names in alike.items():
        if len({formats[name] for name in names}) == 1:
            entries[glob] = formats[names[0]]
        else:
            entries.update({name: formats[name] for name in names})
    entries = {glob: member for glob, member in entries.items() if member != usual}
    return read_spec({**entries, "*": usual} if entries else usual)
