"""What `pick` prints for its choice: the `compare` and `train` commands, and the same in Python."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.options import format_flags, shared_fields
from qrotary_bench.planning.budgets import Candidate, Fitter
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.reports.records import REFERENCE
from qrotary_bench.rotary.schedule import ADAPTER_LR, RotationSettings
from qrotary_bench.training.inputs import default_lr, resolve_rotation
from qrotary_bench.training.settings import StepSettings

# Only the commands have `adamw-fp8`.
_OPTIMIZERS = {"adamw": "torch.optim.AdamW", "adamw-8bit": "bitsandbytes.optim.AdamW8bit"}


class Recipes(NamedTuple):
    compare: str | None  # None for several ranks, since a comparison cannot shard.
    train: str
    python: str
    options: dict[str, Any]  # For `load_rotary`.


def write_recipes(winner: Candidate, rivals: Sequence[RunSpec], fitter: Fitter) -> Recipes:
    """`rivals` are the backends to compare the winner with, under its settings."""
    settings, target = fitter.fit(winner).settings, fitter.target
    backend = winner.spec.backend.shortest
    defaults = dataclasses.asdict(StepSettings(compute_dtype="fp32" if target.on_cpu else None))
    values = shared_fields(settings, StepSettings)
    values["seq_len"] = fitter.planner.request.given.seq_len  # Without one, no row is truncated.
    always_shown = ("model", "batch_size", "embeddings")
    values = {k: v for k, v in values.items() if v != defaults[k] or k in always_shown}

    names = [backend, *(rival.backend.shortest for rival in rivals)]
    formats = [name for name in names if name != REFERENCE] or names
    flags = format_flags({**values, "backends": formats, "no_reference": REFERENCE not in names})
    if rivals and REFERENCE not in names:  # Only dense can show training noise with one seed.
        flags.append("--seeds 0,1,2")
    compare: str | None = " ".join(["qrotary-bench compare", *flags])
    launcher = "qrotary-bench"
    options = {k: v for k, v in values.items() if hasattr(RotationSettings, k)}
    train = format_flags({**values, "backend": backend})
    if target.world_size > 1:
        compare, options["shard"], values["shard"] = None, True, True
        # Without the `--`, torchrun takes --master for one of its own options.
        launcher = f"torchrun --nproc-per-node {target.world_size} -m -- qrotary_bench"
        train.append("--shard")
    accepted = (*options, "device", "trust_remote_code", "revision")
    keywords = {k: v for k, v in values.items() if k in accepted}
    python = _python(winner.spec, settings, keywords, fitter)
    return Recipes(compare, " ".join([launcher, "train", *train]), python, options)


def _python(spec: RunSpec, settings: PickSettings, keywords: dict[str, Any], fitter: Fitter) -> str:
    """Return code that sets the model and the optimizer up as `train` would."""
    planner, backend = fitter.planner, spec.backend.shortest
    backend += f":engine={settings.engine}" * (settings.engine != "auto")
    arguments = [repr(settings.model), repr(backend), *(f"{k}={v!r}" for k, v in keywords.items())]
    optimizer = _OPTIMIZERS.get(settings.optimizer, "torch")
    modules = sorted({optimizer.partition(".")[0], "torch"})
    lines = [*(f"import {module}" for module in modules), "import qrotary_bench as qr"]
    if any(planner.target.local_backend(m).calibrates for m in planner.inventories(spec, settings)):
        lines += _calibration(fitter, keywords)
        arguments.append("calibration=calibration")
    if settings.mode.has_two_lrs and not settings.adapter_lr:
        arguments.append(f"adapter_lr={ADAPTER_LR:g}")
    lines.append(f"model, rotation = qr.load_rotary({', '.join(arguments)})")
    if settings.checkpointing:
        offload = ", offload_activations=True" * bool(settings.offload_activations)
        lines.append(f"qr.checkpoint_blocks(model{offload})")
    lr = default_lr(resolve_rotation(settings, planner.empty_model)[1])
    if settings.optimizer in _OPTIMIZERS:
        lines.append(f"optimizer = {optimizer}(rotation.parameters(), lr={lr:g}, weight_decay=0.0)")
        lines.append("rotation.attach(optimizer)")
    return "\n".join(lines)


def _calibration(fitter: Fitter, keywords: dict[str, Any]) -> list[str]:
    """Return code that makes calibration data which serves until the user's own replaces it."""
    model = fitter.planner.request.model
    comment = "# A few batches of your own rows would calibrate better."
    if not model.pretrained or model.uses_byte_tokenizer:
        size = model.config.get_text_config().vocab_size
        return [f"calibration = [torch.randint({size}, (8, 64))]  {comment}"]
    loading = [f"{k}={keywords[k]!r}" for k in ("trust_remote_code", "revision") if k in keywords]
    return [
        "from pydoc_data.topics import topics",
        "from transformers import AutoTokenizer",
        f"tokenizer = AutoTokenizer.from_pretrained({', '.join([repr(model.name), *loading])})",
        comment,
        "texts = [text[:1000] for text in topics.values()][:16]",
        'calibration = [tokenizer(text, return_tensors="pt").input_ids for text in texts]',
    ]
