"""Rotation under Hugging Face's `Trainer`, and its subclasses such as TRL's `SFTTrainer`.

Callbacks come too late to choose the optimizer's parameters, and are not told which checkpoint a
run resumes from. So methods of the one instance are wrapped.

A checkpoint is the trained model, as `save_pretrained` writes it. `Trainer` cannot resume from that
if adapters were merged, which cannot be undone exactly, or if tensors were given their published
names, which it skips. The model's own state is then in the checkpoint's `resume` folder.
"""

import contextlib
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from qrotary_bench.errors import InputError
from qrotary_bench.integrations.distributed import reduce_gradients
from qrotary_bench.models.export import Origin
from qrotary_bench.models.files import WeightFiles, load_tree, save_tree
from qrotary_bench.models.pretrained import restore_original_configs
from qrotary_bench.rotary.layers import RotaryEmbedding
from qrotary_bench.rotary.linear import rotary_weights
from qrotary_bench.rotary.lora import base_parameters
from qrotary_bench.rotary.rotation import Rotation, driver_of

_RESUME = "resume"


def attach_trainer(trainer: Any, rotation: Rotation) -> None:
    """Make `trainer` train every block, and keep the rotation's state in its checkpoints.

    Call it before `trainer.train()`, in place of `rotation.attach`.
    """
    _check_supported(trainer, rotation)
    origin, out = Origin.of(trainer.model), Path(trainer.args.output_dir).resolve()
    home = origin.weights.source_folder if origin else None
    # The trainer overwrites its folder's model, and overwrites or deletes its checkpoints.
    if origin and home and out == (home.parent if home.match("checkpoint-*") else home):
        origin.weights.relocate(driver_of(rotation).rotary.settings.master_dir)
    hooks = _Hooks(trainer, rotation)
    for name in [name for name in vars(_Hooks) if not name.startswith("__")]:
        original = getattr(trainer, name)
        setattr(trainer, name, functools.partial(getattr(hooks, name), original))
    if trainer.args.world_size > 1:  # Evaluation mode differs only in not adding DDP.
        accelerator = trainer.accelerator
        accelerator.prepare_model = functools.partial(
            accelerator.prepare_model, evaluation_mode=True
        )


class _Hooks:
    """Each method replaces the trainer's of the same name, which it receives as `original`."""

    def __init__(self, trainer: Any, rotation: Rotation) -> None:
        self.trainer, self.rotation = trainer, rotation
        self.state_file = f"rotation-{trainer.args.process_index}.safetensors"
        self.saving_checkpoint = False

    def create_optimizer(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_new = self.trainer.optimizer is None
        frozen = [p for p in self.rotation.parameters() if not p.requires_grad]
        for parameter in frozen:  # Trainer optimizes only those that require a gradient.
            parameter.requires_grad_(True)
        try:
            optimizer = original(*args, **kwargs)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        if is_new:
            _use_32_bit_embedding_state(self.trainer.model, self.trainer.optimizer)
        self.rotation.attach(self.trainer.optimizer)
        steps = self.trainer.state.max_steps  # 0 until train() has been called.
        reason = driver_of(self.rotation).rotary.schedule.too_short_reason(steps)
        if steps and reason and not self.rotation.passes:
            raise InputError(reason)
        return optimizer

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if self.trainer.accelerator.sync_gradients:  # The loss is scaled for DDP's plain average.
            reduce_gradients(self.rotation)
        return loss

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.saving_checkpoint = True
        try:
            original(*args, **kwargs)
        finally:
            self.saving_checkpoint = False

    def _save(
        self, original: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        model, options = self.trainer.model, self.trainer.args
        if not options.should_save or not isinstance(model, PreTrainedModel):
            original(output_dir, *args, **kwargs)
            return
        folder, origin = Path(output_dir or options.output_dir), Origin.of(model)
        if self.saving_checkpoint:
            shutil.rmtree(folder / _RESUME, ignore_errors=True)
        elif (folder / self.state_file).exists() and not (folder / _RESUME).exists():
            # This checkpoint resumes from its top-level weights, which are about to be replaced.
            # Legacy: every one of release bbff008 does, and has any adapters unmerged among them.
            _preserve_resume_weights(folder)
        # After `load_rotary`, the model's own `save_pretrained` does this.
        with contextlib.nullcontext() if origin else restore_original_configs(model, folder):
            original(output_dir, *args, **kwargs)
        if origin and isinstance(self.trainer.processing_class, PreTrainedTokenizerBase):
            origin.restore_tokenizer(self.trainer.processing_class, folder)
        loads_again = options.load_best_model_at_end or not options.save_only_model
        if self.saving_checkpoint and loads_again and _missing_parameters(model, folder):
            type(model).save_pretrained(model, folder / _RESUME, save_original_format=False)
            for file in (folder / _RESUME).glob("*config.json"):
                file.unlink()  # The folder must not load as a model.

    def _load_from_checkpoint(
        self, original: Callable[..., Any], checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        if Path(checkpoint).is_dir() and not Path(checkpoint, self.state_file).exists():
            raise InputError(
                f"{checkpoint} has no {self.state_file}, so the rotation cannot resume from it. "
                "To start over from its weights, give the folder to qr.load_rotary()."
            )
        original(_state_folder(self.trainer.model, checkpoint), *args, **kwargs)

    def _load_best_model(self, original: Callable[..., Any]) -> None:
        state = self.trainer.state
        best = state.best_model_checkpoint
        state.best_model_checkpoint = _state_folder(self.trainer.model, best)
        try:
            original()
        finally:
            state.best_model_checkpoint = best

    def _save_optimizer_and_scheduler(self, original: Callable[..., Any], output_dir: str) -> None:
        original(output_dir)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        save_tree(self.rotation.state_dict(), Path(output_dir) / self.state_file)

    def _load_optimizer_and_scheduler(
        self, original: Callable[..., Any], checkpoint: str | None
    ) -> None:
        if checkpoint is not None:
            self.rotation.load_state_dict(load_tree(Path(checkpoint) / self.state_file))
        original(checkpoint)


def _state_folder(model: Any, checkpoint: str) -> str:
    """Return the checkpoint's folder to resume from. Refuse missing weights: Trainer only logs."""
    folder = Path(checkpoint, _RESUME) if Path(checkpoint, _RESUME).is_dir() else Path(checkpoint)
    if not any(folder.glob("model*.safetensors")):
        return checkpoint
    missing, base = _missing_parameters(model, folder), base_parameters(model).keys()
    adapters = dict(model.named_parameters()).keys() - base
    if missing & base or (adapters and adapters <= missing):
        raise InputError(
            f"{checkpoint} lacks {min(missing)}, so this model cannot resume from it. Rotate with "
            "the settings that it was saved with, or give the folder to qr.load_rotary() to start "
            "over from its weights."
        )
    return str(folder)


def _missing_parameters(model: Any, folder: Path) -> set[str]:
    """Return the Parameters that the folder holds under none of their names."""
    keys = {*WeightFiles(folder).shapes, *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
    present = {p for name, p in model.named_parameters(remove_duplicate=False) if name in keys}
    return {name for name, parameter in model.named_parameters() if parameter not in present}


def _preserve_resume_weights(checkpoint: Path) -> None:
    """Copy a checkpoint's weights before they are replaced: its optimizer state needs them."""
    partial = checkpoint / f".{_RESUME}"
    partial.mkdir(exist_ok=True)
    for file in checkpoint.glob("model*.safetensors*"):
        shutil.copy(file, partial)
    partial.rename(checkpoint / _RESUME)


def _use_32_bit_embedding_state(model: Any, optimizer: Any) -> None:
    """Do for our embeddings what Trainer does for each `nn.Embedding` under bitsandbytes."""
    if type(optimizer).__module__.startswith("bitsandbytes."):
        for module in model.modules():
            if isinstance(module, RotaryEmbedding):
                optimizer.mng.register_module_override(module, "weight", {"optim_bits": 32})


def _holds_dense_reference(trainer: Any) -> bool:
    """Return whether a trainer such as DPO's runs a plain copy of the same checkpoint each step."""
    reference = getattr(trainer, "ref_model", None)
    if reference is None or getattr(trainer.args, "precompute_ref_log_probs", True):
        return False
    names = (getattr(model, "name_or_path", None) for model in (reference, trainer.model))
    return len(set(names)) == 1 and not rotary_weights(reference)


def _check_supported(trainer: Any, rotation: Rotation) -> None:
    if not isinstance(trainer, Trainer) or not isinstance(rotation, Rotation):
        raise InputError("Call attach_trainer(trainer, rotation) with a Trainer and a Rotation.")
    rotary, args = driver_of(rotation).rotary, trainer.args
    reads_head = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    head = reads_head and trainer.model.get_output_embeddings()
    problems = {
        "This trainer is attached already. Attach it once.": "create_optimizer" in vars(trainer),
        "The trainer must hold the rotation's own model. Drop model_init and peft_config.": (
            trainer.model is not rotary.model or trainer.model_init is not None
        ),
        "A rotation cannot run under DeepSpeed or FSDP. Use plain torchrun.": (
            trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        ),
        "Trainer evaluates and saves on one rank, which a sharded model cannot. Drop shard=True, "
        "or use your own loop or `qrotary-bench train --shard`.": rotary.shard,
        "A rotation cannot run under DataParallel. Use torchrun, or make one GPU visible.": (
            args.n_gpu > 1
        ),
        f"optim={args.optim.value} updates outside its own step. Use adamw_torch.": (
            "layerwise" in args.optim.value or "lomo" in args.optim.value
        ),
        "TRL reads the head's matrix directly. Use embeddings='dense'.": (
            head and head.weight in rotary.weights
        ),
        "TRL has loaded a second, unquantized copy of the model as its reference. Set "
        "precompute_ref_log_probs=True in its config, so that the model is its own reference.": (
            _holds_dense_reference(trainer)
        ),
        "sync_ref_model would average weights that are frozen and quantized. Turn it off.": (
            getattr(args, "sync_ref_model", False)
        ),
    }
    for message, applies in problems.items():
        if applies:
            raise InputError(message)
