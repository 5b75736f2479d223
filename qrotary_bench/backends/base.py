"""The interface that every format implements."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.engines import ENGINE_NAMES, engines_for
from qrotary_bench.backends.engines.base import Cast, Engine, QuantizedWeight
from qrotary_bench.backends.fp8 import Scaling
from qrotary_bench.backends.packed import Packed, Shape, decoded_rows
from qrotary_bench.backends.rounding import Rounding
from qrotary_bench.errors import UnavailableError, check_choice
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.machine.devices import import_problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """A stateless format for an (out, in) matrix. Its dataclass fields are its options.

    A format says what is stored (`pack`, `stored`) and how operands are rounded (`rounding`). The
    rest is handed to an engine. The packed tensors are the same under every engine, so `auto` is
    settled per device and a frozen layer can move between devices.
    """

    name: ClassVar[str]
    library: ClassVar[str | None] = None  # What `pack` imports, under every engine.
    coded: ClassVar[bool] = True  # Whether `stored` gives codes, and not plain floats.
    opaque: ClassVar[bool] = False  # Whether it has no `stored`, so that only `unpack` can read it.
    lossless: ClassVar[bool] = False
    calibrates: ClassVar[bool] = False

    engine: str = "auto"

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINE_NAMES)

    def pack(self, weight: Tensor) -> Packed:
        raise NotImplementedError

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        """Pack for inputs whose second moments, `x.T @ x`, are `hessian`."""
        return self.pack(weight)

    def stored(self, packed: Packed, shape: Shape) -> Coded | Tensor:
        """The packed tensors as the engines read them."""
        raise NotImplementedError

    @functools.cached_property
    def rounding(self) -> Rounding:
        return None

    def new_scaling(self) -> Scaling | None:
        """The amax history that one layer keeps, if this format takes scales from one."""
        return None

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        weight = QuantizedWeight(self, packed, (shape[0], shape[1]))
        return self.runner(packed[0].device).unpack(weight, dtype)

    def rows(self, bands: Packed, band: Shape, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Some rows of a vocabulary, from its `joined` bands. `band` is the shape of the first."""
        stored = self.stored(bands, band)
        if isinstance(stored, Coded):
            return decoded_rows(stored, ids).to(dtype)
        return stored.index_select(0, ids).to(dtype)

    @property
    def joins_bands(self) -> bool:
        """Whether `joined` bands are a packed matrix too: not if each has a scale for all of it."""
        return not self.opaque

    def joins_bands_on(self, device: torch.device) -> bool:
        """A GPU finishes one band's product sooner than the host can launch the next."""
        return device.type == "cuda" and self.joins_bands

    def cast(self, x: Tensor, dtype: torch.dtype, scaling: Scaling | None = None) -> Tensor | Cast:
        """The part of `linear` in `dtype` that needs no weight, so that layers can share it."""
        return self.runner(x.device).cast(self, x, dtype, scaling.input if scaling else None)

    def linear(
        self,
        x: Tensor | Cast,
        packed: Packed,
        shape: Shape,
        bias: Tensor | None,
        scaling: Scaling | None = None,
    ) -> Tensor:
        """`x @ weight.T + bias` for a 2-D `x` or its `cast`, in its dtype and outside autograd."""
        return self.runner(packed[0].device).linear(
            x, QuantizedWeight(self, packed, shape, scaling), bias
        )

    def input_grad(
        self, grad: Tensor, packed: Packed, shape: Shape, scaling: Scaling | None = None
    ) -> Tensor:
        """`grad @ weight` for a 2-D `grad`."""
        return self.runner(packed[0].device).input_grad(
            grad, QuantizedWeight(self, packed, shape, scaling)
        )

    @property
    def engines(self) -> tuple[str, ...]:
        """Those that serve this format, in the order in which `auto` tries them."""
        return tuple(self.candidates)

    @functools.cached_property
    def candidates(self) -> dict[str, Engine]:
        return engines_for(self)

    def engine_on(self, device: torch.device) -> str:
        return self.runner(device).name

    def runner(self, device: torch.device) -> Engine:
        """The engine that runs on `device`. A named engine never falls back."""
        if device not in self._settled:
            self._settled[device] = self._first_working(self._allowed(), device)
        return self._settled[device]

    def planned_runner(self, capability: tuple[int, int]) -> Engine:
        """As `runner`, for a GPU that is not here."""
        for engine in map(self.candidates.get, self._allowed()):
            if engine and engine.runs_on(self, capability):
                return engine
        raise UnavailableError(
            "{} cannot run on the {} engine at compute capability {}.{}. Use engine auto.".format(
                self.name, self.engine, *capability
            )
        )

    def require(self, device: torch.device) -> None:
        """Raise unless some engine runs on `device`. Unlike `runner`, it tries the plainest first,
        so under `auto` a process that only asks compiles nothing and takes no memory on a GPU."""
        self._first_working(self._allowed()[::-1], device)

    def unavailable_reason(self, engine: str, device: torch.device) -> str | None:
        """Why `engine` cannot run on `device`, with the remedy; None if it can."""
        if engine not in self.candidates:
            return f"it has no such engine. Use auto, {', '.join(self.engines)}."
        if self.library and (problem := import_problem(self.library)):
            return problem
        return self.candidates[engine].unavailable_reason(self, device)

    def caveat(self, device: torch.device) -> str | None:
        """What a reader of this backend's timings on `device` must know."""
        chosen, allowed = self.runner(device), self._allowed()
        passed = allowed[: allowed.index(chosen.name)]
        notes = [self.candidates[name].fallback_note(self, device) for name in passed]
        return " ".join(filter(None, [*notes, chosen.caveat(self, device)])) or None

    def _allowed(self) -> tuple[str, ...]:
        return self.engines if self.engine == "auto" else (self.engine,)

    def _first_working(self, engines: tuple[str, ...], device: torch.device) -> Engine:
        for engine in engines:
            if self.unavailable_reason(engine, device) is None:
                return self.candidates[engine]
        plainest = self._allowed()[-1]
        reason = self.unavailable_reason(plainest, device)
        raise UnavailableError(f"{self.name} cannot run on the {plainest} engine: {reason}")

    @functools.cached_property
    def _settled(self) -> dict[torch.device, Engine]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be loaded on another machine, and chooses its engines anew."""
        return {k: v for k, v in vars(self).items() if k not in ("_settled", "candidates")}
