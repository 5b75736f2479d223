"""What a model's files call its layers, which is also what inference servers call them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.models.empty import non_text_parameters
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.served.container import Matrix, StoredLayer, UnservableError
from qrotary_bench.rotary.discovery import parent_names
from qrotary_bench.rotary.linear import original_module
from qrotary_bench.rotary.lora import base_parameters

_STAND_IN_WIDTH = 3


def stored_layers(
    model: Any, matrix: Matrix, source: PretrainedWeights | None = None
) -> list[StoredLayer]:
    """Find a matrix's linear layers in the files, by converting a tensor of its rows' numbers."""
    height, count = matrix.part_shape[0], matrix.shape[0] if matrix.is_experts else 1
    rows = torch.arange(count * height).view(*matrix.shape[:-2], height, 1)
    stand_in = rows.repeat_interleave(_STAND_IN_WIDTH, dim=-1)
    is_row_major = not (matrix.is_experts and matrix.layout.transposed)
    for tensors in _in_files(model, matrix.name, stand_in, source) if is_row_major else ():
        layers = [_as_layer(key, values, height) for key, values in tensors.items()]
        found = [layer for layer in layers if layer]
        if found == layers and (matrix.is_experts or found[0].rows == slice(0, height)):
            return found
    raise UnservableError(
        f"{matrix.name} cannot be served in {matrix.format}: this model's files do not hold it as "
        f"plain linear layers. Give {matrix.skip_option}, or use bf16."
    )


def module_paths(matrix: Matrix, layers: Sequence[StoredLayer]) -> list[str]:
    """Name a matrix's module as transformers does, and as the files do."""
    stored = (
        each.path.rsplit(".", 2)[0] if matrix.is_experts else each.path for each in layers[:1]
    )
    return list(dict.fromkeys([matrix.module, *stored]))


def ignored_modules(
    model: Any, quantized: Mapping[Matrix, Collection[str]], source: PretrainedWeights | None
) -> list[str]:
    """Return the modules that a loader might take for quantized, as `Container.config` has them."""
    base, names = set(base_parameters(model).values()), {matrix.name for matrix in quantized}
    ours = {part for paths in quantized.values() for p in paths for part in parent_names(f"{p}.")}
    ignored, towers = [], non_text_parameters(model)

    def largest_part(key: str) -> list[str]:
        """Name a tensor by its largest module with nothing quantized. Servers rename the inside."""
        return [f"{part}." for part in parent_names(key) if part not in ours][:1]

    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, dims = name.rpartition(".")[0], attrgetter(name)(model).dim()
        is_table = isinstance(original_module(model.get_submodule(path)), nn.Embedding)
        if dims < 2 or is_table or name in names or parameter not in base:
            continue
        keys = source.keys_of(name) if source else []
        if parameter in towers:
            ignored += [part for key in (name, *keys) for part in largest_part(key)]
        elif dims == 2 and name.endswith(".weight"):
            ignored += [path, *(key.rpartition(".")[0] for key in keys)]
        elif dims == 3 and path.endswith("experts"):
            ignored += [f"{path}.", *(key.partition("experts.")[0] + "experts." for key in keys)]
    if source:
        lacking = [key for key in source.unused_keys if len(source.files.shapes[key]) > 1]
        ignored += [part for key in lacking for part in largest_part(key)]
    return list(dict.fromkeys(ignored))


def _in_files(
    model: Any, name: str, values: Tensor, source: PretrainedWeights | None
) -> Iterator[dict[str, Tensor]]:
    """Yield a tensor as the original's files hold it, and then as its family's usually do."""
    from transformers.core_model_loading import revert_weight_conversion

    if source:
        if source.shares_a_tensor(name):
            return
        yield source.to_checkpoint_layout(model, {name: values})
    yield revert_weight_conversion(model, {name: values})


def _as_layer(key: str, rows: Tensor, height: int) -> StoredLayer | None:
    """Return the layer whose weight is consecutive rows of one part, or None if it is not that."""
    if not key.endswith(".weight") or rows.shape[1:] != (_STAND_IN_WIDTH,):
        return None
    part, first = divmod(int(rows[0, 0]), height)
    expected = torch.arange(len(rows)).add_(rows[0, 0])[:, None].expand_as(rows)
    if first + len(rows) > height or not torch.equal(rows, expected):
        return None
    return StoredLayer(key.removesuffix(".weight"), part, slice(first, first + len(rows)))
