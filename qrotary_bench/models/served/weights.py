"""Quantizing trained weights once, a matrix at a time, and running them as a server would."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.formats.integers import Gptq
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.requantize import Grid, round_to_grid
from qrotary_bench.errors import InputError
from qrotary_bench.kernels.coded import amax
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.models.empty import streamed_model, tensor_dtype
from qrotary_bench.models.files import SourceChangedError, load_tree, save_tree
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.rounding import round_stochastically
from qrotary_bench.models.served.container import InputRounding, Matrix
from qrotary_bench.models.served.plan import ServingPlan
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.layers import is_plain_embedding
from qrotary_bench.rotary.linear import exported_values, rotary_weights
from qrotary_bench.rotary.weights.calibration import InputMoments, calibrate

Reader = Callable[[str], Tensor]

# The share of a GPTQ matrix's codes that a merge may move, before its old corrections do worse than
# calibrating again, and before they do worse than none. Both were measured on SmolLM2 in 4 bits.
_MOVED_TO_CALIBRATE, _MOVED_TO_DROP = 0.025, 0.12
CALIBRATION_TOKENS, _CALIBRATION_LEN = 4096, 1024
ROUNDED_TWICE = (
    "Without master weights, the trained weights were quantized already. Quantizing them again "
    "adds error."
)


class CodeFolder:
    """Quantized matrices that cannot be made again from their weights alone, in a file each."""

    def __init__(self, path: Path, names: Iterable[str] = ()) -> None:
        self.path = path
        self.names = {name for name in names if self._file(name).exists()}

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def save(self, name: str, packed: Sequence[Packed]) -> None:
        self.path.mkdir(exist_ok=True)
        save_tree(packed, self._file(name))
        self.names.add(name)

    def load(self, name: str, device: torch.device) -> list[Packed]:
        try:
            parts = load_tree(file := self._file(name))
        except InputError as error:
            raise InputError(f"{file} is damaged. Delete it, and it is made anew.") from error
        return [tuple(tensor.to(device) for tensor in part) for part in parts]

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"


def keep_codes(model: nn.Module, plan: ServingPlan, codes: CodeFolder, can_calibrate: bool) -> bool:
    """Store the codes of a rotating model that hold a calibration, or are all that is left.

    If the caller `can_calibrate`, a merged matrix that has rotated is left to that: its active
    period gave it few tokens to calibrate on, and its adapter little time to learn the errors.

    Return whether some matrix has no master weights, and must be quantized anew all the same.
    """
    rounds_twice, tensor_scales = False, {}
    for weight in rotary_weights(model):
        backend, masterless = weight.backend, weight.store.kind == "none"
        if weight.name not in plan.quantized or not (weight.calibrates or masterless):
            continue
        limit = _MOVED_TO_CALIBRATE * (not weight.rotates) if can_calibrate else _MOVED_TO_DROP
        packed, master = weight.last_quantized()
        device = weight.parameter.device
        packed = [tuple(tensor.to(device) for tensor in part) for part in packed]
        if not packed:  # It has been active from the start.
            continue
        merged = exported_values(model, weight.name).to(device)
        before = weight.dequantize(packed) if master is None else master.to(merged)
        is_unchanged = torch.equal(merged, before)
        if is_unchanged or master is None:
            if not is_unchanged:  # llama.cpp must find a block's scale from its new weights.
                grid = Grid(None if backend.peak_code else packed)
                packed = _requantize(plan.quantized[weight.name], merged, grid)
            codes.save(weight.name, packed)
            if backend.shares_scale:
                tensor_scales[weight.name] = packed[0][-1].item()
        elif weight.calibrates and isinstance(backend, Gptq) and merged.dim() == 2 and limit:
            (now,), (then,) = weight.layout.split(merged), weight.layout.split(before)
            updated, moved = backend.pack_updated(now, then, packed[0])
            if moved <= limit:
                codes.save(weight.name, [updated])
    for group in plan.fused:  # A server would misread them, unless all have one tensor scale.
        if len({tensor_scales.get(name) for name in group}) > 1:
            codes.names.difference_update(group)
            rounds_twice = True
    return rounds_twice


def keep_own_codes(
    original: PretrainedWeights,
    plan: ServingPlan,
    exact: Reader,
    codes: CodeFolder,
    device: torch.device,
) -> None:
    """Store the `exact` weights of each matrix that `original` has in its format, under its scales.

    One that has trained far from those levels gets new ones. It is left out if those need
    calibration, or a tensor scale that the matrices fused with it must share.
    """
    for name, matrix in plan.quantized.items():
        with contextlib.suppress(SourceChangedError):  # Then new scales will have to do.
            if name in codes or not original.has_codes(name, matrix.backend):
                continue
            own = original.codes(name, matrix.backend)
            if exact == original.read and original.is_as_quantized(name):
                codes.save(name, own)
                continue
            values = exact(name).to(device)
            first = matrix.layout.split(values)[0]
            calibrates = matrix.backend.calibrates and not matrix.is_experts
            if calibrates and not round_to_grid(matrix.backend, first, own[0], name):
                continue
            packed = _requantize(matrix, values, Grid(own))
            is_fused = matrix.backend.shares_scale and not matrix.is_experts
            if not is_fused or packed[0][-1].item() == own[0][-1].item():
                codes.save(name, packed)
    original.close()


def _requantize(matrix: Matrix, values: Tensor, grid: Grid) -> list[Packed]:
    backend = matrix.backend
    return [
        grid.quantize(
            backend, part, i, matrix.name, functools.partial(backend.pack_calibrated, part, None)
        )
        for i, part in enumerate(matrix.layout.split(values))
    ]


class ServedWeights:
    """A model's Parameters as a server holds them, each made from the exact one when it is read.

    A matrix in one of `codes` is taken from there, and `calibrate` adds to the last of them. Any
    other is rounded to nearest, unless it `is_trained` and that would round its update away.
    """

    def __init__(
        self,
        plan: ServingPlan,
        model: nn.Module,
        exact: Reader,
        dtype: torch.dtype,
        device: torch.device,
        codes: Sequence[CodeFolder],
        is_trained: bool = True,
    ) -> None:
        self.plan, self.exact, self.dtype = plan, exact, dtype
        self._model, self._device, self._codes = model, device, codes
        self._grid = Grid(is_trained=is_trained)
        self._groups = {name: group for group in plan.fused for name in group}
        self._amax = functools.cache(lambda name: amax(exact(name)).item())

    def uncalibrated(self) -> list[str]:
        """Return the matrices that would be rounded to nearest, though their format calibrates."""
        linear = [m for m in self.plan.quantized.values() if not m.is_experts]
        return [m.name for m in linear if m.backend.calibrates and not self._stored_in(m.name)]

    def packed(self, name: str, hessian: Tensor | None = None) -> list[Packed]:
        """Return a quantized matrix's tensors, for each of its parts."""
        if codes := self._stored_in(name):
            return codes.load(name, self._device)
        matrix = self.plan.quantized[name]
        backend, parts = matrix.backend, matrix.layout.split(self.exact(name))

        def pack(part: Tensor) -> Packed:
            if backend.shares_scale and name in self._groups:
                return backend.pack_fused(part, max(map(self._amax, self._groups[name])))
            return backend.pack_calibrated(part, hessian)

        grid = self._grid if hessian is None else Grid(is_trained=False)  # GPTQ carries it over.
        try:
            return [
                grid.quantize(backend, part, index, name, functools.partial(pack, part))
                for index, part in enumerate(part.to(self._device) for part in parts)
            ]
        except InputError as error:
            raise type(error)(f"Cannot quantize {name}: {error}") from error

    def read(self, name: str) -> Tensor:
        """Return a Parameter's served values, in fp32."""
        if (matrix := self.plan.quantized.get(name)) is None:
            values = self.exact(name)
            if not values.is_floating_point():
                return values
            dtype = tensor_dtype(self._model, name, self.dtype)
            return round_stochastically(name, values, dtype).float()
        values = torch.empty(matrix.shape, device=self._device)
        for part, packed in zip(matrix.layout.split(values), self.packed(name), strict=True):
            part.copy_(matrix.backend.unpack(packed, matrix.part_shape, torch.float32))
        return values

    def calibrate(self, empty: nn.Module, batches: Sequence[Any], step: Callable[[], None]) -> None:
        """Run GPTQ on the `uncalibrated` matrices, block by block, calling `step` after each."""
        waiting = set(self.uncalibrated())

        def read(name: str) -> Tensor:
            return self.exact(name) if name in waiting else self.read(name)

        @contextlib.contextmanager
        def observing(block: nn.Module) -> Iterator[None]:
            mine = [names[p] for p in block.parameters() if names[p] in waiting]
            moments = {name: InputMoments() for name in mine}
            with contextlib.ExitStack() as hooks:
                for name, each in moments.items():
                    layer = empty.get_submodule(self.plan.quantized[name].module)
                    hook = functools.partial(_observe, each)
                    hooks.callback(layer.register_forward_pre_hook(hook).remove)
                yield
            for name in mine:
                release_freed_memory()
                self._codes[-1].save(name, self.packed(name, moments.pop(name).hessian))
                waiting.remove(name)
            step()

        if waiting:
            names = {parameter: name for name, parameter in empty.named_parameters()}
            model = layerwise_model(empty, self.plan, read, self._device, runs_head=False)
            calibrate(model, list(find_blocks(model).values()), batches, observing)

    def _stored_in(self, name: str) -> CodeFolder | None:
        shares = self.plan.quantized[name].backend.shares_scale
        needed = self._groups.get(name, [name]) if shares else [name]  # Or their scales may differ.
        return next((codes for codes in self._codes if all(n in codes for n in needed)), None)


def joined_calibration(batches: Sequence[Tensor], max_len: int) -> list[Tensor]:
    """Join rows of tokens into a few long ones, since each batch reads all the weights again."""
    tokens = torch.cat([batch.flatten() for batch in batches])
    return [row[None] for row in tokens.split(min(max_len, _CALIBRATION_LEN))]


def layerwise_model(
    empty: Any, plan: ServingPlan, read: Reader, device: torch.device, runs_head: bool = True
) -> Any:
    """Make an empty model `read` each of the plan's matrices only while its layer runs."""
    names = {parameter: name for name, parameter in empty.named_parameters()}
    embedding, head = empty.get_input_embeddings(), empty.get_output_embeddings()
    by_layer, head_weight = {matrix.name for matrix in plan.matrices}, getattr(head, "weight", None)
    if is_plain_embedding(embedding) and embedding.weight is not head_weight:
        by_layer.add(names[embedding.weight])
    if head_weight is not None and not runs_head:
        by_layer.add(names[head_weight])
    return streamed_model(empty, read, device, by_layer=by_layer)


def served_model(empty: Any, plan: ServingPlan, read: Reader, device: torch.device) -> Any:
    """Return a model of the served weights, whose layers quantize their inputs as a server's do."""
    rounding = functools.cache(plan.container.input_rounding)
    linear: list[Matrix] = [matrix for matrix in plan.quantized.values() if not matrix.is_experts]
    for matrix in linear:
        if round_input := rounding(matrix.backend):
            hook = functools.partial(_round_input, round_input)
            empty.get_submodule(matrix.module).register_forward_pre_hook(hook)
    return layerwise_model(empty, plan, read, device)


def _observe(moments: InputMoments, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
    moments.observe(args[0])


def _round_input(rounding: InputRounding, layer: nn.Module, args: tuple[Tensor, ...]) -> Any:
    return (rounding(args[0]), *args[1:]) if args[0].numel() else None
