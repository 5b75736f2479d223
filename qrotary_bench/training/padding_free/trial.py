"""Finding out whether a model keeps joined rows apart, by trying it.

A recurrence, a convolution or ALiBi carries one row into the next, and some models ignore the
positions that they are given. So a few rows go through the model padded with a mask, and then
joined. Each block's output, the logits and the loss must agree.

The trial needs no weights: each large matrix acts as a fixed random one of low rank. So it is quick
for a model of any size, and the planners and every run of a comparison decide alike.
"""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only

from qrotary_bench.errors import out_of_memory
from qrotary_bench.machine import compat
from qrotary_bench.models.skeleton import build_skeleton
from qrotary_bench.rotary.plan.discovery import find_blocks

_aten = torch.ops.aten
_LENGTHS = (7, 11, 5)
_FILLED, _RANK, _TOLERANCE = 2**16, 32, 1e-4
_FOUND: dict[str, bool] = {}


def keeps_rows_apart(config: Any, trust_remote_code: bool = False) -> bool:
    """False too for a model that fails on joined rows, or for libraries too old to join them."""
    key = config.to_json_string()
    if key not in _FOUND and compat.HAS_VARLEN_ATTENTION:
        with _disable_current_modes(), torch.random.fork_rng(devices=[]), torch.no_grad():
            model = build_skeleton(copy.deepcopy(config), trust_remote_code=trust_remote_code)
            try:
                with warnings.catch_warnings(), compat.without_autocast():
                    warnings.simplefilter("ignore")
                    _FOUND[key] = all(error < _TOLERANCE for error in _differences(model))
            except Exception as error:  # Whatever a model raises here, padding is right for it.
                if out_of_memory(error):
                    raise
                _FOUND[key] = False
    return _FOUND.get(key, False)


def _differences(model: Any) -> list[float]:
    from qrotary_bench.training.padding_free.attention import Rows, run_joined

    torch.default_generator.manual_seed(0)
    _fill_small_parameters(model)
    rows = Rows.of(_LENGTHS, max(_LENGTHS), torch.device("cpu"), fused=True)
    mask = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
    ids = torch.randint(3, min(256, model.config.get_text_config().vocab_size), mask.shape) * mask
    labels = ids.masked_fill(~mask, -100)
    labels[:, 0] = -100
    outputs: list[Tensor] = []
    for block in find_blocks(model).values():
        block.register_forward_hook(
            lambda _, __, out: outputs.append(tree_flatten(out)[0][0].clone())
        )
    with _WithoutWeights():
        stock = model(input_ids=ids, attention_mask=mask.long(), labels=labels, use_cache=False)
    padded, outputs[:] = [*outputs, stock.logits], []
    with _WithoutWeights(shifted=sum(_LENGTHS)):
        ours = run_joined(model, ids, rows, labels=rows.joined(labels))
    both = zip([*outputs, ours.logits], padded, strict=True)
    pairs = [(a[0], b[mask]) for a, b in both if b.shape[:2] == mask.shape]
    pairs += [(ours[name], stock[name]) for name in stock if name.endswith("loss")]
    return [((a - b).norm() / b.norm()).item() for a, b in pairs]


def _fill_small_parameters(model: Any) -> None:
    """Zeros would hide a leak, and large biases would drown it."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and (parameter.dim() < 2 or parameter.numel() <= _FILLED):
            values = torch.randn(parameter.shape)
            if values.dim() > 1:
                parameter.data = values * values.shape[-1] ** -0.5
            else:
                parameter.data = values / 8 + ("bias" not in name)


class _WithoutWeights(TorchDispatchMode):
    """Stands in for the matrices that a skeleton has left unfilled.

    A model that counts positions itself may use them only far into a sequence, as Llama 4 does to
    scale its queries. To show that in a short trial, a count of `shifted` positions starts far in.
    """

    def __init__(self, shifted: int | None = None) -> None:
        super().__init__()
        self._shifted, self._factors = shifted, functools.cache(_factors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket
        if op is _aten.convolution and args[1].shape[-1] > 1:
            # It settles the matter, and the state-space scan that follows one can take gigabytes.
            raise NotImplementedError("A convolution reaches into the row before.")
        if op is _aten.embedding and _is_unfilled(args[0]):
            table, up = self._factors(257, args[0].shape[1])
            return table[args[1] % 257] @ up * 16
        if op in (_aten.mm, _aten.bmm, _aten._grouped_mm) and _is_unfilled(args[1]):
            return self._product(*args[:2])
        if op is _aten.addmm and _is_unfilled(args[2]):
            return args[0] + self._product(*args[1:3])
        if op in (_aten.index, _aten.index_select, _aten.clone) and _is_unfilled(args[0]):
            on_meta = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
            return torch.zeros(()).expand(func(*on_meta).shape)  # Such as the chosen experts.
        result = func(*args, **(kwargs or {}))
        return result + 2**20 if op is _aten.arange and len(result) == self._shifted else result

    def _product(self, left: Tensor, unfilled: Tensor) -> Tensor:
        down, up = self._factors(*unfilled.shape[-2:])
        return (left.float() @ down @ up).to(left.dtype)


def _is_unfilled(tensor: Tensor) -> bool:
    single = tensor.untyped_storage().nbytes() == tensor.element_size()
    return single and tensor.is_floating_point() and tensor.numel() > 1


def _factors(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Their product keeps the size of what it multiplies."""
    generator = torch.Generator().manual_seed(rows + columns)
    down = torch.randn(rows, _RANK, generator=generator) * rows**-0.5
    return down, torch.randn(_RANK, columns, generator=generator) * _RANK**-0.5
