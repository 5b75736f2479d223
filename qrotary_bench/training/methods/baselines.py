"""The baselines: full AdamW, PEFT's LoRA and QLoRA, and BAdam, each through its own library."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import UnavailableError
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.rotary.active_fp8 import has_fp8_gemm
from qrotary_bench.rotary.discovery import find_blocks, match_adapter_targets
from qrotary_bench.rotary.layers import expert_tensor_names, matrix_layout
from qrotary_bench.rotary.linear import plain_layout
from qrotary_bench.rotary.lora import init_down, peft_factors
from qrotary_bench.rotary.plan import marked_heads
from qrotary_bench.rotary.schedule import ADAPTER_LR, ADAPTER_OPTIONS, ADAPTER_SCALE
from qrotary_bench.rotary.weights.loading import QuantizedSource, second_quantization_note
from qrotary_bench.training.methods.base import Baseline
from qrotary_bench.training.tasks.base import Weights


class Full(Baseline):
    """Full fine-tuning of every parameter, the embedding too."""

    lr = 1e-4
    trains_everything = True

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.model = weights.dense_model(device)


class FullFloat8(Full):
    """Full fine-tuning under torchao's `rowwise` FP8 recipe, like `--active-precision fp8`."""

    libraries = ("torchao.float8",)
    served_as = "fp8-rowwise"

    def __init__(self, weights: Weights, device: torch.device) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        super().__init__(weights, device)
        self.is_emulated = not has_fp8_gemm(device)
        layers = {
            layer
            for block in find_blocks(self.model).values()
            for layer in block.modules()
            if type(layer) is torch.nn.Linear and not any(side % 16 for side in layer.weight.shape)
        }
        if not layers:
            raise UnavailableError(
                "torchao's float8 takes only nn.Linear layers whose sizes are multiples of 16, and "
                "this model's blocks have none. Use the baseline full."
            )
        # Without padding, its weight gradient takes only a multiple of 16 tokens.
        config = dataclasses.replace(
            Float8LinearConfig.from_recipe_name("rowwise"),
            emulate=self.is_emulated,
            pad_inner_dim=True,
        )
        convert_to_float8_training(
            self.model, module_filter_fn=lambda layer, _: layer in layers, config=config
        )

    def notes(self) -> list[str]:
        return ["Its FP8 arithmetic is emulated: this device has no FP8 GEMM."] * self.is_emulated


class Lora(Baseline):
    """PEFT's LoRA on the blocks' linear layers and experts, with our adapters' settings.

    Its adapters are initialized as ours are, so that runs of one seed can be paired.
    """

    lr, rank = ADAPTER_LR, 16
    libraries: tuple[str, ...] = ("peft",)
    options = ("lr", "rank")
    rotation_options = ("adapter_rank", *ADAPTER_OPTIONS)

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        rank: int | None = None,
        seed: int = 0,
        adapts_experts: bool = True,
        alpha: float | None = None,
        dropout: float | None = None,
        targets: Sequence[str] = (),
    ) -> None:
        from peft import LoraConfig, get_peft_model

        self._weights, self._device, self._dtype, rank = weights, device, dtype, rank or self.rank
        self.model = model = weights.empty_model(device)
        # Its parent reads that weight and never calls the layer, so an adapter would do nothing.
        unused = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
        modules = {
            name: module
            for prefix, block in find_blocks(model).items()
            for name, module in block.named_modules(prefix=prefix)
            if module not in unused
        }
        layouts = {name: layout for name, m in modules.items() if (layout := plain_layout(m))}
        experts = {
            f"{path}.{name}": m for path, m in modules.items() for name in expert_tensor_names(m)
        }
        targeted = match_adapter_targets(
            targets, [*(f"{path}.weight" for path in layouts), *experts]
        )
        experts = {name: m for name, m in experts.items() if adapts_experts and name in targeted}
        self._num_frozen = sum(model.get_submodule(path).weight.numel() for path in layouts)
        self._transposed = {name for name, layout in layouts.items() if layout.transposed}
        for name in [name for name, _ in model.named_parameters()]:
            parameter, path = model.get_parameter(name), name.removesuffix(".weight")
            parameter.data = weights.read(name).to(parameter.device)
            if path in layouts:  # Converted as it loads, as transformers would do it.
                self._convert_base(path)
                release_freed_memory()
        config = LoraConfig(
            r=rank,
            lora_alpha=alpha or ADAPTER_SCALE * rank,
            target_modules=[path for path in layouts if f"{path}.weight" in targeted],
            target_parameters=list(experts) or None,
            fan_in_fan_out=bool(self._transposed) and type(self) is Lora,
        )
        get_peft_model(model, config)  # In place.
        for parameter in marked_heads(model).values():
            parameter.requires_grad_(True)
        layers = {f"{name}.weight": model.get_submodule(name) for name in layouts}
        self._layers = {name: layer for name, layer in layers.items() if name in targeted}
        self._bases = layers | {
            name: layer.get_base_layer() for name, layer in self._layers.items()
        }
        for name, layer in self._layers.items():
            if dropout:  # PEFT's config refuses it if experts, which take none, are adapted too.
                layer.lora_dropout["default"] = nn.Dropout(dropout)
            initial = init_down(name, rank, layer.in_features, seed)
            layer.lora_A["default"].weight.detach().copy_(initial)
        self._experts = {name: _peft_wrapper(model, name) for name in experts}
        for name, module in experts.items():
            _init_experts(self._experts[name], module, name, rank, seed)
        # The Parameters that are as they were loaded. PEFT renames those of the adapted layers.
        self._by_name = {n: p for n, p in model.named_parameters() if n not in layers}

    def exported_weight(self, name: str) -> Tensor:
        """Merge any adapter into the original weight, as PEFT advises for a quantized base."""
        layer = self._layers.get(name)
        if name in self._by_name:
            return self._by_name[name].detach()
        values = self._weights.read(name).to(self._device)
        if name in self._experts:
            return values + self._experts[name].get_delta_weight("default").detach()
        if layer is None:
            return values
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        return values + self._reorient(name, (up @ down).detach() * layer.scaling["default"])

    def original_copy(self, name: str) -> Tensor | None:
        return self.exported_weight(name) if name in self._by_name else None

    def frozen_weight(self, name: str) -> Tensor | None:
        return self._dequantize(name, self._bases[name].weight) if name in self._bases else None

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        tensors = [t for layer in self._bases.values() for t in self._storage(layer.weight)]
        return tensors, self._num_frozen

    def notes(self) -> list[str]:
        source, backend = self._weights, build_backend(self.served_as)
        if not (isinstance(source, QuantizedSource) and backend.coded):
            return []
        anew = [name for name in self._bases if not source.has_codes(name, backend)]
        return [note] if (note := second_quantization_note(source, anew)) else []

    def _convert_base(self, path: str) -> None:
        # Autocast would save a bf16 copy beside each fp32 weight, and compute the same.
        weight = self.model.get_submodule(path).weight
        weight.data = weight.data.to(self._dtype)

    def _dequantize(self, name: str, weight: Any) -> Tensor:
        return weight.detach()

    def _storage(self, weight: Any) -> list[Tensor]:
        return [weight]

    def _reorient(self, name: str, matrix: Tensor) -> Tensor:
        """Convert between (out, in) and the original module's layout, in either direction."""
        return matrix.t() if name.removesuffix(".weight") in self._transposed else matrix

    def _replace_layer(self, path: str, layer: nn.Module) -> None:
        layer.bias = self.model.get_submodule(path).bias
        self.model.set_submodule(path, layer)

    def _matrix(self, path: str) -> Tensor:
        return self._reorient(path, self.model.get_submodule(path).weight.data).contiguous()


def _peft_wrapper(model: nn.Module, name: str) -> Any:
    """Return PEFT's wrapper for a tensor of experts. It nests one for each tensor of a module."""
    path, _, attribute = name.rpartition(".")
    wrapper: Any = model.get_submodule(path)
    while wrapper.parameter_name != attribute:
        wrapper = wrapper.base_layer
    return wrapper


def _init_experts(wrapper: Any, module: nn.Module, name: str, rank: int, seed: int) -> None:
    layout = matrix_layout(module)
    matrices = layout.split(wrapper.get_param())
    count, (outputs, inputs) = len(matrices), matrices[0].shape
    down = init_down(name, count * rank, inputs, seed).view(count, rank, inputs)
    factors = peft_factors(module, layout, down, down.new_zeros(count, outputs, rank))
    for side, initial in zip((wrapper.lora_A, wrapper.lora_B), factors, strict=True):
        side["default"].weight.detach().copy_(initial)


class QLora(Lora):
    """LoRA over bitsandbytes' NF4 with double quantization."""

    libraries = ("bitsandbytes", "peft")
    served_as = "bnb-nf4:double_quant=true"

    def _convert_base(self, path: str) -> None:
        from bitsandbytes.nn import Linear4bit, Params4bit

        matrix, dtype = self._matrix(path), self._dtype
        layer = Linear4bit(*matrix.shape[::-1], False, dtype, quant_type="nf4", device="meta")
        weight = Params4bit(
            matrix.cpu(), False, compress_statistics=True, quant_type="nf4", module=layer
        )
        layer.weight = weight.to(matrix.device)
        _check_dequantization(path, layer.weight)
        # On some CPUs evaluation would convert the weight for good, to a layout without backward.
        layer.support_avx512bf16_for_cpu = False
        self._replace_layer(path, layer)
        self.model.is_loaded_in_4bit = True

    def _dequantize(self, name: str, weight: Any) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return self._reorient(name, dequantize_4bit(weight.data, weight.quant_state))

    def _storage(self, weight: Any) -> list[Tensor]:
        states = (weight.quant_state, weight.quant_state.state2)
        return [weight.data, *(tensor for state in states for tensor in (state.absmax, state.code))]


def _check_dequantization(path: str, weight: Any) -> None:
    """Refuse the AVX-512 kernel, which misplaces scales unless each row is whole blocks."""
    from bitsandbytes.functional import dequantize_4bit

    state, long_row = weight.quant_state, copy.copy(weight.quant_state)
    if weight.device.type != "cpu" or state.shape[1] % state.blocksize == 0:
        return
    long_row.shape = torch.Size((1, state.shape.numel()))  # The kernel gets a single row right.
    actual, expected = (dequantize_4bit(weight.data, s).flatten() for s in (state, long_row))
    if not torch.allclose(actual, expected, rtol=0.01):
        raise UnavailableError(
            f"On this CPU bitsandbytes dequantizes {path} wrongly: its {state.shape[1]} inputs "
            f"are not a multiple of {state.blocksize}. Run qlora on a GPU, or use lora-torchao."
        )


class LoraTorchao(Lora):
    """LoRA over torchao's weight-only int8."""

    libraries = ("torchao.quantization", "peft")
    served_as = "torchao-int8"

    def _convert_base(self, path: str) -> None:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_
        from transformers import TorchAoConfig
        from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

        matrix, config = self._matrix(path), Int8WeightOnlyConfig(set_inductor_config=False)
        layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(matrix, requires_grad=False)
        quantize_(layer, config)
        self._replace_layer(path, layer)
        self.model.hf_quantizer = TorchAoHfQuantizer(TorchAoConfig(config))  # PEFT looks for it.

    def _dequantize(self, name: str, weight: Any) -> Tensor:
        return self._reorient(name, weight.dequantize())


class BAdam(Full):
    """BAdam trains one unquantized block for `--interval` steps, in descending order."""

    libraries = ("badam",)
    trains_everything = False
    rotation_options = ("interval",)

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        interval: int,
        checkpointing: bool,
    ) -> None:
        super().__init__(weights, device)
        self._interval, blocks = interval, find_blocks(self.model)
        self._blocks = [
            n for n, b in blocks.items() if any(p.requires_grad for p in b.parameters())
        ]
        self._checkpointing, self._weights = checkpointing, weights
        # BAdam is made for a 16-bit model, and keeps an fp32 copy of the block that trains.
        for block in self._blocks:
            for parameter in self.model.get_submodule(block).parameters():
                if parameter.dim() > 1:
                    parameter.data = parameter.data.to(dtype)

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        from badam import BlockOptimizer

        if self._checkpointing and hasattr(self.model, "disable_input_require_grads"):
            # Or its backward would run through every block.
            self.model.disable_input_require_grads()
        # BAdam matches a prefix anywhere in a name, so without the ^, "1." would match "11.".
        self._optimizer = BlockOptimizer(
            optimizer,
            [(f"^{name}$", p) for name, p in self.model.named_parameters() if p.requires_grad],
            [[f"^{name}."] for name in self._blocks],
            switch_block_every=self._interval,
            active_modules=[f"^{name}$" for name in marked_heads(self.model)],
            verbose=0,
        )
        return self._optimizer

    def rotating_blocks(self) -> list[str]:
        return self._blocks

    def active_blocks(self) -> list[str]:
        return [prefix.strip("^.") for prefix in self._optimizer.active_param_prefixs[:1]]

    def num_passes(self, steps: int, skipped: int = 0) -> int:
        # BAdam's first active period is one step short.
        return (steps + (self._interval > 1)) // (self._interval * len(self._blocks))

    def exported_weight(self, name: str) -> Tensor:
        return super().exported_weight(name).float()

    def was_trained(self, name: str) -> bool:
        values = self.model.get_parameter(name)
        return not torch.equal(values, self._weights.read(name).to(values))

    def original_copy(self, name: str) -> Tensor | None:
        values = self.model.get_parameter(name).detach()
        return values if values.dtype == torch.float32 else None

    def activate_worst_cases(self, steps: int) -> Iterator[int]:
        self._activate(0)
        yield min(self._interval, 2)

    def activate_fixed_blocks(self) -> None:
        self._activate(max(0, len(self._blocks) - 2))

    def _activate(self, block: int) -> None:
        self._optimizer.current_block_idx, self._optimizer.global_step = block, -1
        self._optimizer.switch_trainable_params(verbose=0)
