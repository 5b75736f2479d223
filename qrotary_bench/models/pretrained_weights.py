"""A checkpoint's weights under the model's own names, read one Parameter at a time.

Files often name tensors differently from the model, and store experts one by one where the model
fuses them. transformers 5 has conversion tables for both, which we apply lazily.
"""

import collections
import contextlib
import copy
import functools
import math
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.machine.host import ScratchFolder, scratch_root
from qrotary_bench.models.configs import read_config, read_scheme
from qrotary_bench.models.empty import build_empty_model, tensor_dtype
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.peft import PeftAdapter, UnmergedAdapters
from qrotary_bench.models.quantized.files import DequantizedFiles
from qrotary_bench.rotary.linear import linear_layout

_FP8, _INTEGERS = re.compile(r"F8_|torch\.float8"), re.compile(r"[IU]\d|torch\.u?int")
_STACKED = [("MergeModulelist", 0)]
# Two rows of the head are duplicates within this fraction of the median row's norm. Trained rows
# of similar tokens lie several times further apart.
_DUPLICATE_DISTANCE = 0.05


class PretrainedWeights:
    """A model folder's weights. Opening it checks that every Parameter is there, with its shape.

    `read` dequantizes those that are quantized, and as a `QuantizedSource` it has their codes too.
    """

    def __init__(
        self, folder: Path, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False
    ) -> None:
        self.folder, self.dtype, self.trust_remote_code = folder, dtype, trust_remote_code
        self.config = read_config(folder, trust_remote_code)
        self.scheme = read_scheme(folder / "config.json")
        self._quantized = DequantizedFiles(folder, self.scheme) if self.scheme else None
        self.files = self._quantized or WeightFiles(folder)
        self.source_folder: Path | None = folder.resolve()  # Until `relocate`.
        self._scratch_folders: list[ScratchFolder] = []
        self._model = build_empty_model(self.config, "cpu", dtype, trust_remote_code)
        self._shapes = {name: values.shape for name, values in self._model.state_dict().items()}
        # A name in the model -> each (file key, converter or None, matched pattern) behind it.
        self._keys: dict[str, list[tuple[str, Any, str | None]]] = collections.defaultdict(list)
        self._split_from: dict[str, str] = {}  # A part of a fused tensor -> the first part.
        self.unused_keys: list[str] = []  # Such as a vision tower that the text model lacks.
        self._conversions, self._rename = _renamer(self._model)
        self._match_keys()
        self._untied_keys = dict(self._keys)  # Before tied names share their keys.
        self._adapter = PeftAdapter(folder, self._model, lambda key: self._match_key(key)[0])
        self._unmerged = UnmergedAdapters(self.files, self._model)
        self.unused_keys = [key for key in self.unused_keys if key not in self._unmerged.keys]
        self.has_adapter = bool(self._adapter.files or self._unmerged.keys)
        self.untied = not self._match_ties()
        if self.untied:
            self.config.tie_word_embeddings = False
            self.config.get_text_config().tie_word_embeddings = False
            self._model = build_empty_model(self.config, "cpu", dtype, trust_remote_code)
        self.names = [name for name, _ in self._model.named_parameters()]
        for name in self.names:
            self._check(name)

    @property
    def paths(self) -> list[Path]:
        """Return every file that values are read from."""
        return self.files.paths + (self._adapter.files.paths if self._adapter.files else [])

    def relocate(self, scratch: str | os.PathLike[str] | None) -> None:
        """Link or copy the weight files to a scratch folder, so the source may be overwritten."""
        parent = Path(scratch or scratch_root())
        try:
            target = ScratchFolder(parent, "qrotary-source-")
            self._scratch_folders.append(target)  # Some files may be there even if this fails.
            for files in filter(None, (self.files, self._adapter.files)):
                files.link_into(target.path)
        except OSError as error:
            raise InputError(
                f"The model reads weights from {self.folder}, and cannot keep a copy of them in "
                f"{parent}: {error.strerror}. Save to another folder."
            ) from error
        self.source_folder = None

    def empty_model(self, device: torch.device | str) -> Any:
        """Build an empty model, with this checkpoint's buffers but no values in its Parameters."""
        config = copy.deepcopy(self.config)
        model = build_empty_model(config, device, self.dtype, self.trust_remote_code)
        for name, buffer in model.named_buffers():
            if name in self._keys and name in self._shapes:
                buffer.copy_(self.read(name))
        with contextlib.suppress(OSError, ValueError):  # Optional, and only `generate` reads it.
            model.generation_config = type(model.generation_config).from_pretrained(self.folder)
        return model

    def dense_model(self, device: torch.device | str) -> Any:
        model = self.empty_model(device)
        for name, parameter in model.named_parameters():
            parameter.data = self.read(name).to(device)
        return model

    def read(self, name: str) -> Tensor:
        # Legacy: a Trainer checkpoint of bbff008 holds its adapters twice, as PEFT's and as ours.
        adapter = self._adapter if self._adapter.files else self._unmerged
        return adapter.merge_into(name, self._read_unadapted(name))

    def own_formats(self, name: str) -> list[str] | None:
        keys = self._keys.get(self.fused_group(name), ())
        layers = self._quantized.layers if self._quantized else {}
        if (layer := next((layers[key] for key, _, _ in keys if key in layers), None)) is None:
            return None
        return [spec for spec in layer.formats if self.has_codes(name, build_backend(spec))]

    def has_codes(self, name: str, backend: Backend) -> bool:
        files = self._quantized
        parts = self._keys_by_part(name) if files else []
        return bool(files and parts and all(files.holds(keys, backend) for keys in parts))

    def codes(self, name: str, backend: Backend) -> list[Packed]:
        assert self._quantized
        parts = self._keys_by_part(name)
        return [packed for keys in parts for packed in self._quantized.codes(keys, backend)]

    def is_as_quantized(self, name: str) -> bool:
        adapted = self._adapter.changes(name) or self._unmerged.keys
        return not adapted and self.own_formats(name) is not None

    def stored_dtype(self, name: str) -> str:
        """Return the dtype of a Parameter in the files, as they name it."""
        return self.files.dtypes[self._keys[self.fused_group(name)][0][0]]

    def fused_group(self, name: str) -> str:
        """Return a name shared by all the tensors that are fused into one in the file."""
        return self._split_from.get(name, name)

    def shares_a_tensor(self, name: str) -> bool:
        """Return whether the file holds that Parameter and another in one tensor."""
        return name in self._split_from or name in self._split_from.values()

    def keys_of(self, name: str) -> list[str]:
        """Return the keys under which the files hold a Parameter of that very name."""
        return [key for key, _, _ in self._untied_keys.get(name, ())]

    def to_checkpoint_layout(self, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert `model`'s tensors back to this checkpoint's keys, splits and fusions."""
        from transformers.core_model_loading import revert_weight_conversion

        stored, rest, aliases = {}, {}, {names[0]: names for names in _aliases(model)}
        for name, values in tensors.items():
            keys = [k for n in aliases.get(name, [name]) for k in self._untied_keys.get(n, ())]
            if keys and keys[0][1] is None:
                stored.update({key: values for key, _, _ in keys})
            else:
                rest[name] = values
        reverting = copy.copy(model)
        reverting._weight_conversions = [entry for entry in self._conversions if entry.was_used()]
        return {**stored, **revert_weight_conversion(reverting, rest)}

    def _keys_by_part(self, name: str) -> list[list[str]]:
        """Return the keys whose rows make up a matrix, or each of its experts.

        There are none if transformers does more to the tensors than stack and join them.
        """
        keys = [] if self.shares_a_tensor(name) else self._keys.get(name, [])
        if not keys or (converter := keys[0][1]) is None:
            return [[key] for key, _, _ in keys[:1]]
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        if steps not in (_STACKED, [*_STACKED, ("Concatenate", 1)]):
            return []
        by_pattern = ([k for k, _, p in keys if p == each] for each in converter.source_patterns)
        return [list(part) for part in zip(*by_pattern, strict=False)]

    def _read_unadapted(self, name: str) -> Tensor:
        first, dtype = self.fused_group(name), tensor_dtype(self._model, name, self.dtype)
        key, converter, _ = self._keys[first][0]
        if converter is None:
            return self.files.read(key, dtype)
        converter = copy.deepcopy(converter)
        for key, _, pattern in self._keys[first]:
            load = functools.partial(self.files.read, key, dtype)
            converter.add_tensor(first, key, pattern, load)
        try:
            values = converter.convert(first, model=self._model, config=self.config)[name]
        except (RuntimeError, KeyError, ValueError) as error:
            raise self._shape_error(name, one_line(error)) from error
        values = values[0] if isinstance(values, list) else values
        if values.shape != self._shapes[name]:
            raise self._shape_error(name, f"shape {tuple(values.shape)}")
        return values.contiguous()

    def prefetch(self, name: str) -> None:
        for key, _, _ in self._keys[self.fused_group(name)]:
            self.files.prefetch(key)

    def close(self) -> None:
        """Release the mapped pages. A later `read` opens the file again."""
        self.files.close()

    def _match_key(self, key: str) -> tuple[str | None, Any, str | None]:
        for name, converter, pattern in (self._rename(key), (key, None, None)):
            prefix = f"{self._model.base_model_prefix}."
            for full in (name, prefix + name, name.removeprefix(prefix)):
                if full in self._shapes:
                    return full, converter, pattern
        return None, None, None

    def _match_keys(self) -> None:
        for key in sorted(self.files.shapes, key=_natural_order):
            name, converter, pattern = self._match_key(key)
            if name is None:
                self.unused_keys.append(key)
                continue
            self._keys[name].append((key, converter, pattern))
            if self._quantized and key in self._quantized.layers and converter is None:
                layout = linear_layout(self._model.get_submodule(name.rpartition(".")[0]))
                if layout and layout.transposed:
                    self._quantized.transpose(key)
            targets = converter.target_patterns if converter else []
            for target in targets[1:]:
                self._split_from[name.replace(targets[0], target)] = name

    def _match_ties(self) -> bool:
        """Let tied Parameters be stored under either name. Return False if their values differ."""
        tied = True
        for names in _aliases(self._model):
            stored = [name for name in names if name in self._keys]
            for name in names if stored else ():
                self._keys.setdefault(name, self._keys[stored[0]])
            to_compare = names if stored and any(map(self._adapter.changes, names)) else stored
            if len(to_compare) > 1 and not torch.equal(*map(self.read, to_compare[:2])):
                tied = False
        return tied

    def _check(self, name: str) -> None:
        keys = self._keys.get(self.fused_group(name))
        if not keys:
            raise InputError(
                f"The checkpoint in {self.folder} lacks the tensor {name}. Check that its "
                "config.json belongs to these weights, and that every shard is there."
            )
        for key, _, _ in keys if self._model.get_parameter(name).is_floating_point() else ():
            if self._is_quantized(key):
                raise InputError(
                    f"{self.folder} is quantized in a way that we cannot read: {key} holds "
                    f"{self.files.dtypes[key]} codes, with no scale that its config.json accounts "
                    "for. Download it again, or give the original model."
                )
        shapes = [self.files.shapes[key] for key, _, _ in keys]
        if keys[0][1] is None:
            if shapes[0] != self._shapes[name]:
                raise self._shape_error(name, f"shape {shapes[0]}")
        elif len(keys[0][1].target_patterns) == 1:
            if (total := sum(map(math.prod, shapes))) != self._shapes[name].numel():
                raise self._shape_error(name, f"{total:,} values in {len(keys)} tensors")

    def _is_quantized(self, key: str) -> bool:
        """Return whether a tensor holds codes. FP8 with no scale anywhere is an ordinary dtype."""
        if _FP8.match(self.files.dtypes[key]):
            return bool(self.scheme) or any("scale" in other for other in self.unused_keys)
        return bool(_INTEGERS.match(self.files.dtypes[key]))

    def _shape_error(self, name: str, found: str) -> InputError:
        return InputError(
            f"The tensor {name} should have shape {tuple(self._shapes[name])}, but {self.folder} "
            f"gives {found}. Check that its config.json belongs to these weights."
        )


def _aliases(model: nn.Module) -> list[list[str]]:
    """Return the names of each Parameter, of which a tied one has several."""
    aliases: dict[nn.Parameter, list[str]] = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    return list(aliases.values())


def _renamer(model: Any) -> tuple[list[Any], Any]:
    """Return the conversion tables, and a function from key to (name, converter, pattern)."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # transformers 4, which MS-AMP runs with, names tensors as its files do.
        return [], lambda key: (key, None, None)
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}

    def rename(key: str) -> tuple[str, Any, str | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters)
        return name, by_pattern.get(pattern), pattern

    return mapping, rename


def _natural_order(key: str) -> list[str]:
    """Return a sort key that puts expert 2 before expert 10."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


def find_untrained_tokens(
    weights: PretrainedWeights, tokens: Sequence[int], stops: Collection[int]
) -> list[int]:
    """Return the `tokens` that pretraining never saw, such as a base model's end of turn.

    Their rows of the head nearly equal another token's, so a model with a frozen head can never
    learn to prefer them. It does no harm if only `stops` share a row.
    """
    name = _head_name(weights.empty_model("cpu")) if tokens else None
    if name is None:
        return []
    rows = weights.read(name)
    tokens = [token for token in tokens if token < len(rows)]
    distances = torch.cdist(rows[tokens], rows, compute_mode="donot_use_mm_for_euclid_dist")
    near = distances <= _DUPLICATE_DISTANCE * rows.norm(dim=1).median()
    duplicates = ({*row.nonzero().flatten().tolist()} for row in near)
    return [t for t, d in zip(tokens, duplicates, strict=True) if len(d) > 1 and not d <= {*stops}]


class ReinitializedWeights(PretrainedWeights):
    """Weights in which each of `tokens` gets a distinct row of the head, the same every time."""

    def __init__(self, folder: Path, tokens: Sequence[int], trust_remote_code: bool) -> None:
        self.tokens: Sequence[int] = ()  # Opening the files reads tied weights as they are.
        super().__init__(folder, trust_remote_code=trust_remote_code)
        self.tokens = tokens

    def read(self, name: str) -> Tensor:
        values = self.read_original(name)
        if not self.tokens or name not in self._head_names:
            return values
        values = values.clone()  # It may be mapped from the file.
        values[list(self.tokens)] = _perturb_rows(values, self.tokens)
        return values

    def new_rows(self) -> dict[int, Tensor]:
        if not self.tokens:
            return {}
        head = self.read(min(self._head_names))
        return {token: head[token].clone() for token in self.tokens}

    def read_original(self, name: str) -> Tensor:
        return super().read(name)

    @functools.cached_property
    def _head_names(self) -> set[str]:
        model = self.empty_model("cpu")
        head = model.get_output_embeddings().weight
        return {name for name, p in model.named_parameters(remove_duplicate=False) if p is head}


def _perturb_rows(rows: Tensor, tokens: Sequence[int]) -> Tensor:
    """Move each token's row in a random direction, by half the median distance to the mean row.

    So a trained row that another token's was copied from keeps what it had learned. NumPy's sums
    and this generator's stream are the same for any thread count and release.
    """
    sample = rows[:: max(1, len(rows) // 4096)].double().numpy()
    distance = np.median(np.sqrt(np.square(sample - sample.mean(axis=0)).sum(axis=1))) / 2
    noise = np.stack([np.random.RandomState(t).standard_normal(rows.shape[1]) for t in tokens])
    noise /= np.sqrt(np.square(noise).sum(axis=1, keepdims=True))
    return rows[list(tokens)] + torch.from_numpy(distance * noise).to(rows.dtype)


def _head_name(model: Any) -> str | None:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return next((name for name, p in model.named_parameters() if p is head), None)
