"""Rotation under Hugging Face's `Trainer`, and its subclasses such as TRL's `SFTTrainer`.

Callbacks come too late to choose the optimizer's parameters, and are not told which checkpoint a
run resumes from. So methods of the one instance are wrapped.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, Trainer

from qrotary_bench.errors import InputError
from qrotary_bench.integrations.distributed import reduce_gradients
from qrotary_bench.models.files.tensor_tree import load_tree, save_tree
from qrotary_bench.models.peft_folder import write_adapter
from qrotary_bench.rotary.adapters import adapted_layers
from qrotary_bench.rotary.layers.embedding import RotaryEmbedding
from qrotary_bench.rotary.rotation import Rotation, driver_of


def attach_trainer(trainer: Any, rotation: Rotation) -> None:
    """Make `trainer` train every block, and keep the rotation's state in its checkpoints.

    Call it before `trainer.train()`, in place of `rotation.attach`.
    """
    _check(trainer, rotation)
    hooks = _Hooks(trainer, rotation)
    for name in [name for name in vars(_Hooks) if not name.startswith("__")]:
        stock = getattr(trainer, name)
        setattr(trainer, name, functools.partial(getattr(hooks, name), stock))
    if trainer.args.world_size > 1:  # This mode does all that the other does, except add DDP.
        accelerator = trainer.accelerator
        accelerator.prepare_model = functools.partial(
            accelerator.prepare_model, evaluation_mode=True
        )


class _Hooks:
    """Each method stands in for the trainer's of the same name, which it gets as `stock`."""

    def __init__(self, trainer: Any, rotation: Rotation) -> None:
        self.trainer, self.rotation = trainer, rotation
        self.file = f"rotation-{trainer.args.process_index}.safetensors"

    def create_optimizer(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        own = self.trainer.optimizer is None
        frozen = [p for p in self.rotation.parameters() if not p.requires_grad]
        for parameter in frozen:  # It takes only those that require a gradient.
            parameter.requires_grad_(True)
        try:
            optimizer = stock(*args, **kwargs)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        if own:
            _widen_embedding_state(self.trainer.model, self.trainer.optimizer)
        self.rotation.attach(self.trainer.optimizer)
        steps = self.trainer.state.max_steps  # 0 until train() has been called.
        short = driver_of(self.rotation).rotary.schedule.too_short(steps)
        if steps and short and not self.rotation.passes:
            raise InputError(short)
        return optimizer

    def training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = stock(*args, **kwargs)
        if self.trainer.accelerator.sync_gradients:  # It scales its loss for DDP's plain average.
            reduce_gradients(self.rotation)
        return loss

    def _save_checkpoint(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        model = self.trainer.model
        own = {key: value for key, value in vars(model).items() if key == "save_pretrained"}
        if isinstance(model, PreTrainedModel):
            model.save_pretrained = functools.partial(_save_to_resume, self.trainer)
        try:
            stock(*args, **kwargs)
        finally:
            vars(model).pop("save_pretrained", None)
            vars(model).update(own)

    def _save_optimizer_and_scheduler(self, stock: Callable[..., Any], output_dir: str) -> None:
        stock(output_dir)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        save_tree(self.rotation.state_dict(), Path(output_dir) / self.file)

    def _load_optimizer_and_scheduler(
        self, stock: Callable[..., Any], checkpoint: str | None
    ) -> None:
        if checkpoint is not None:
            path = Path(checkpoint) / self.file
            if not path.exists():
                raise InputError(
                    f"{checkpoint} has no {self.file}, so the rotation cannot go on from it. "
                    "To start anew from its weights, give the folder to qr.load_rotary()."
                )
            self.rotation.load_state_dict(load_tree(path))
        stock(checkpoint)


def _save_to_resume(trainer: Any, folder: str, **options: Any) -> None:
    """Adapters stay apart, as merging cannot be undone exactly."""
    model = trainer.model
    # Trainer saves experts under their published names, which its resume then passes over.
    type(model).save_pretrained(model, folder, **{"save_original_format": False, **options})
    # PEFT's files let `from_pretrained` apply them. But Trainer would push those beside the merged
    # model, and cannot load shards that have them.
    whole = Path(folder, "model.safetensors").exists()
    if adapted_layers(model) and whole and not trainer.args.push_to_hub:
        write_adapter(model, Path(folder), base=None)


def _widen_embedding_state(model: Any, optimizer: Any) -> None:
    """As Trainer does under bitsandbytes' optimizers, for each module that is an `nn.Embedding`."""
    if type(optimizer).__module__.startswith("bitsandbytes."):
        for module in model.modules():
            if isinstance(module, RotaryEmbedding):
                optimizer.mng.register_module_override(module, "weight", {"optim_bits": 32})


def _check(trainer: Any, rotation: Rotation) -> None:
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
    }
    for message, found in problems.items():
        if found:
            raise InputError(message)
