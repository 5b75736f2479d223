"""What `pick` chose, as a command and as Python."""

import dataclasses
from typing import Any

import pandas as pd
from transformers import PreTrainedModel

from qrotary_bench.options import flags, shared_fields
from qrotary_bench.planning.budgets.fitting import Candidate, Fitter
from qrotary_bench.planning.budgets.statement import statement
from qrotary_bench.planning.target import CUDA_NOTE
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import checkpointing_switch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    """`qr.load_rotary(name, choice.backend, **choice.options)` sets it up, as does `qr.rotate`.

    With `ranks`, only the first does. Turn checkpointing on yourself if `checkpointing` is true;
    `python` shows how.
    """

    backend: str
    active_blocks: int | None
    checkpointing: bool
    embeddings: str
    options: dict[str, Any]
    need_bytes: int
    budget_bytes: int
    host_bytes: int = 0
    disk_bytes: int = 0  # The masters'.
    sent_bytes_per_step: int = 0  # By each rank.
    command: str = dataclasses.field(repr=False)
    python: str = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)
    candidates: pd.DataFrame = dataclasses.field(repr=False, compare=False)
    baselines: pd.DataFrame = dataclasses.field(
        repr=False, compare=False, default_factory=pd.DataFrame
    )


def make_choice(
    backend: str, candidate: Candidate, fitter: Fitter, table: pd.DataFrame, peers: pd.DataFrame
) -> Choice:
    settings, row, need, _ = fitter.fitted(candidate)
    on_cpu = fitter.target.on_cpu
    defaults = dataclasses.asdict(StepSettings(compute_dtype="fp32" if on_cpu else None))
    values = shared_fields(settings, StepSettings)
    values["seq_len"] = fitter.planner.request.given.seq_len  # Without one, rows stay whole.
    always = ("model", "batch_size", "embeddings")
    values = {
        name: value for name, value in values.items() if value != defaults[name] or name in always
    }
    options = {k: v for k, v in values.items() if hasattr(RotationSettings, k)}
    compare = " ".join(
        ["qrotary-bench compare", *flags({**values, "backends": backend, "no_reference": True})]
    )
    train, ranks = " ".join(["train", *flags({**values, "backend": backend})]), fitter.target.ranks
    if ranks > 1:  # A comparison cannot shard.
        values["shard"] = options["shard"] = True
    sharded = f"torchrun --nproc-per-node {ranks} -m qrotary_bench {train} --shard"

    spec = backend if settings.engine == "auto" else f"{backend}:engine={settings.engine}"
    loading = {
        k: v
        for k, v in values.items()
        if k in (*options, "device", "trust_remote_code", "revision")
    }
    arguments = ", ".join(
        [repr(settings.model), repr(spec), *(f"{k}={v!r}" for k, v in loading.items())]
    )
    lines = ["import qrotary_bench as qr", f"model, rotation = qr.load_rotary({arguments})"]
    lines += [f"model.{checkpointing_switch(PreTrainedModel)}()"] * bool(settings.checkpointing)
    notes = [
        *statement(fitter, candidate),
        f"The need is for batches of {settings.batch_size} x {settings.seq_len} tokens, with the "
        "loss from qr.next_token_loss: whole logits take more.",
    ]
    if settings.compute_dtype == "fp16":
        notes.append("In your own loop, use torch.autocast in float16 and a GradScaler.")
    notes += [f"To fine-tune: qrotary-bench {train}"] * (ranks == 1)
    if not on_cpu:
        notes.append("It is an estimate, whose method was checked on one kind of GPU, an H200.")
        notes += filter(None, [row["detail"].removeprefix(CUDA_NOTE).strip()])
    return Choice(
        backend=backend,
        active_blocks=settings.active_blocks,
        checkpointing=bool(settings.checkpointing),
        embeddings=str(settings.embeddings),
        options=options,
        need_bytes=need.device,
        budget_bytes=fitter.limits.device or 0,
        host_bytes=need.host,
        disk_bytes=need.disk,
        sent_bytes_per_step=row.get("sent_bytes_per_step", 0),
        command=sharded if ranks > 1 else compare,
        python="\n".join(lines),
        notes=notes,
        candidates=table,
        baselines=peers,
    )
