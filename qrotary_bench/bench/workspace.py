"""The model, the data and the settings of a command, checked and prepared before any training."""

import contextlib
import dataclasses
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from qrotary_bench import compat
from qrotary_bench.bench.defaults import default_rate, with_length, with_rotation
from qrotary_bench.bench.settings import RunSettings
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.schedule import Schedule
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.data.corpus import Reader, describe, write_splits
from qrotary_bench.workload.export import write_random_model
from qrotary_bench.workload.model import ModelChoice
from qrotary_bench.workload.skeleton import build_skeleton
from qrotary_bench.workload.weight_files import digest_of

S = TypeVar("S", bound=RunSettings)

# Options that say which runs to make, or where and when to write, and change no result.
_NOT_SHARED = {"backends", "baselines", "no_reference", "devices", "python", "timing_runs"}
_NOT_SHARED |= {"out", "timeout", "master_dir"}
_NOT_SHARED |= {"export_dtype", "resume", "save_every", "keep", "eval_every"}
# More than a time budget gets through; beyond that the data repeats.
_TOKENS_PER_SECOND = {"cpu": 5_000, "cuda": 200_000}


@dataclasses.dataclass(frozen=True)
class Workspace(Generic[S]):
    settings: S
    model_folder: Path
    shared: dict[str, Any]  # The part of every record that says what was compared.
    schedule: Schedule
    model: ModelChoice

    @property
    def default_lr(self) -> float:
        return default_rate(self.schedule)

    def announce(self, say: Callable[[str], None]) -> None:
        """What was read, and what the user should know before waiting for a run."""
        settings = self.settings
        say(describe(self.shared["data"]))
        if settings.steps and (short := self.schedule.too_short(settings.steps)):
            say(f"Warning: {short}")
        narrow = settings.device == "cpu" and settings.compute_dtype == "bf16"
        if narrow and not compat.has_native_cpu_bf16():
            say("Warning: This CPU emulates bf16, many times slower. Use --compute-dtype fp32.")


def prepare(
    settings: S, scratch: Path, epochs: float | None = None, ranks: int = 1
) -> Workspace[S]:
    """With `epochs`, all the data is read, and it sets the steps."""
    options, trust = settings.read_options(), settings.trust_remote_code
    if not settings.seeds or len(set(settings.seeds)) < len(settings.seeds):
        raise InputError("--seeds needs one or more different seeds, such as 0,1,2.")
    model = ModelChoice.find(settings.model, trust)
    model.check_length(settings.seq_len)
    skeleton = build_skeleton(model.config, trust_remote_code=trust)
    settings, schedule = with_rotation(settings, skeleton)

    per_step, wanted = settings.batch_size * settings.grad_accum * ranks, None
    if epochs is None:
        settings = with_length(settings, schedule)
        pace = _TOKENS_PER_SECOND[str(settings.device).partition(":")[0]] * ranks
        by_time = int((settings.time_budget or 0) * pace / settings.seq_len)
        wanted = settings.steps * per_step if settings.steps else by_time
    training = Reader(settings.data, model, settings.seq_len, options)
    held_out = (
        Reader(settings.eval_data, model, settings.seq_len, options) if settings.eval_data else None
    )
    data = write_splits(scratch, training, held_out, wanted, settings.eval_sequences)
    if epochs is not None:
        steps = math.ceil(epochs * data["sequences"]["train"] / per_step)
        settings = with_length(dataclasses.replace(settings, steps=steps), schedule)
    settings = dataclasses.replace(settings, lr=tuple(dict.fromkeys(settings.lr)))
    if len(settings.lr) > 1 and not data["sequences"]["validation"]:
        raise InputError("There is too little data to choose among rates. Give more, or one --lr.")

    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    folder = model.folder if model.pretrained and model.folder else scratch / "model"
    if not model.pretrained:
        _check_room(scratch, parameters * model.dtype.itemsize)
        write_random_model(model.config, folder, trust)
    digest = digest_of(Checkpoint(folder, trust_remote_code=trust).files.paths)
    about = {"digest": digest, "parameters": parameters, "pretrained": model.pretrained}
    about.update(byte_tokens=model.reads_bytes, config_digest=model.config_digest())
    chosen = {k: v for k, v in dataclasses.asdict(settings).items() if k not in _NOT_SHARED}
    chosen = {
        key: list(value) if isinstance(value, tuple) else value for key, value in chosen.items()
    }
    shared = {"settings": chosen, "model": about, "data": data}
    schedule = Schedule(schedule.sizes, settings.rotation(seed=settings.seeds[0]))
    return Workspace(settings, folder.resolve(), shared, schedule, model)


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(
            prefix="qrotary-", dir=root, ignore_cleanup_errors=True
        )
    except OSError as error:
        raise InputError(
            f"Cannot write in {root}: {error.strerror}. Give another --master-dir."
        ) from error
    with folder as name:
        yield Path(name).resolve()


def _check_room(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise InputError(
            f"The random weights need {nbytes / 2**30:.1f} GiB, but {folder.parent} has "
            f"{free / 2**30:.1f} GiB free. Give a --master-dir on a larger disk."
        )
