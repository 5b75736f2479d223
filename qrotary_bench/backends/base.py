"""The interface that every format implements."""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench import compat
from qrotary_bench.backends.requirements import import_problem
from qrotary_bench.errors import InputError, NonFiniteError, UnavailableError, check_choice
from qrotary_bench.kernels.coded import Coded

if TYPE_CHECKING:
    from qrotary_bench.backends.fp8.window import Scaling

Packed = tuple[Tensor, ...]
Shape = tuple[int, int]

ENGINES = ("auto", "vendor", "fused", "scaled-mm", "int-mm", "emulated")
UNFUSED = "The GEMM is real, but its casts are plain torch: a fused kernel would be faster."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """A stateless format for an (out, in) matrix. Its dataclass fields are its options.

    The packed tensors are the same under every engine, so `auto` is settled per device and a
    frozen layer can move between devices.
    """

    name: ClassVar[str]
    engines: ClassVar[tuple[str, ...]] = ("fused", "vendor", "emulated")  # Fastest first.
    library: ClassVar[str | None] = None  # What `pack` imports, under every engine.
    lossless: ClassVar[bool] = False
    calibrates: ClassVar[bool] = False

    engine: str = "auto"

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)

    def pack(self, weight: Tensor) -> Packed:
        raise NotImplementedError

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        """Pack for inputs whose second moments, `x.T @ x`, are `hessian`."""
        return self.pack(weight)

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        shape = (shape[0], shape[1])
        engine = self.engine_on(packed[0].device)
        if engine == "vendor":
            return self._vendor_unpack(packed, shape, dtype)
        stored = self._stored(packed, shape)
        if engine == "fused":
            from qrotary_bench.kernels import tiled

            return tiled.decode(stored).to(dtype)
        return (stored.decode() if isinstance(stored, Coded) else stored).to(dtype)

    def linear(
        self,
        x: Tensor,
        packed: Packed,
        shape: Shape,
        bias: Tensor | None,
        scaling: "Scaling | None" = None,
    ) -> Tensor:
        """`x @ weight.T + bias` for a 2-D `x`, in its dtype and outside autograd."""
        if self.engine_on(x.device) == "fused":
            from qrotary_bench.kernels import tiled

            return tiled.linear(x, self._stored(packed, shape), bias)
        return F.linear(x, self.unpack(packed, shape, x.dtype), bias)

    def input_grad(
        self, grad: Tensor, packed: Packed, shape: Shape, scaling: "Scaling | None" = None
    ) -> Tensor:
        """`grad @ weight` for a 2-D `grad`."""
        if self.engine_on(grad.device) == "fused":
            from qrotary_bench.kernels import tiled

            return tiled.input_grad(grad, self._stored(packed, shape))
        return grad @ self.unpack(packed, shape, grad.dtype)

    def new_scaling(self) -> "Scaling | None":
        """The amax history that one layer keeps, if this format takes scales from one."""
        return None

    def engine_on(self, device: torch.device) -> str:
        """The engine that runs on `device`. A named engine never falls back."""
        for engine in self.engines if self.engine == "auto" else (self.engine,):
            problem = self.problem(engine, device)
            if problem is None:
                return engine
        raise UnavailableError(f"{self.name} cannot run on the {engine} engine: {problem}")

    def problem(self, engine: str, device: torch.device) -> str | None:
        """Why `engine` cannot run on `device`, with the remedy; None if it can."""
        if engine not in self.engines:
            return f"it has no such engine. Use auto, {', '.join(self.engines)}."
        if self.library and (problem := import_problem(self.library)):
            return problem
        if engine != "fused":
            return None
        if device.type != "cpu":
            return "the fused kernels run only on a CPU. Use engine auto."
        return import_problem("numba")

    def caveat(self, device: torch.device) -> str | None:
        """What a reader of this backend's timings on `device` must know."""
        if self.engine_on(device) == "emulated":
            return "Emulated in plain torch: its time is not that of a tuned kernel."
        if self.engine_on(device) == "fused" and compat.onednn_beats_mkl():
            return (
                "In fp32 the fused engine multiplies with oneDNN, which on this CPU is faster than "
                "the MKL that dense and the baselines use. A lead in speed is that, not the format."
            )
        return None

    def _stored(self, packed: Packed, shape: Shape) -> Coded | Tensor:
        """The packed tensors as the `fused` and `emulated` engines read them."""
        raise NotImplementedError

    def _vendor_unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


def amax(x: Tensor) -> Tensor:
    """The largest magnitude as an fp32 scalar, with no full-size temporary."""
    low, high = compat.aminmax(x.detach())
    return torch.maximum(-low.float(), high.float())


def checked(weight: Tensor) -> Tensor:
    """`weight`, detached, once it is known to be a finite matrix.

    Quantizers hide faults: bitsandbytes turns NaN into a finite number.
    """
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.numel():
        raise InputError(
            f"Only a floating-point (out, in) matrix can be packed, not {weight.dtype} of shape "
            f"{tuple(weight.shape)}."
        )
    if not weight.is_meta and not amax(weight).isfinite():
        raise NonFiniteError(
            "The weight holds NaN or infinity. Check the checkpoint, or lower the learning rate."
        )
    return weight.detach()
