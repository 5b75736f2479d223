"""A checkpoint's weights under the model's own names, read one Parameter at a time."""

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

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.machine.host import OwnFolder, scratch_root
from qrotary_bench.models.configs import read_config
from qrotary_bench.models.empty import build_skeleton, stored_dtype
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.peft import StoredAdapter, UnmergedAdapters

# A checkpoint seen through a model's own names, one Parameter at a time.
#
# Files often name tensors otherwise than the model does, and store experts one by one where the
# model fuses them. transformers 5 has tables for both, which we apply lazily.

_FP8, _INTEGERS = re.compile(r"F8_|torch\.float8"), re.compile(r"[IU]\d|torch\.u?int")


class PretrainedWeights:
    """Opening one checks that every Parameter is there, with its shape."""

    def __init__(
        self, folder: Path, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False
    ) -> None:
        self.folder, self.dtype, self.trust_remote_code = folder, dtype, trust_remote_code
        self.config = read_config(folder, trust_remote_code)
        self.files = WeightFiles(folder)
        self.home: Path | None = folder.resolve()  # Until `leave_home`.
        self._kept: list[OwnFolder] = []
        self._model = build_skeleton(self.config, "cpu", dtype, trust_remote_code)
        self._shapes = {name: values.shape for name, values in self._model.state_dict().items()}
        self._keys: dict[str, list[tuple[str, Any, str | None]]] = collections.defaultdict(list)
        self._converted: dict[str, str] = {}  # A tensor split off another -> the first of them.
        self.unused_keys: list[str] = []  # Such as a vision tower that the text model lacks.
        self._conversions, self._rename = _renamer(self._model)
        self._match_keys()
        self._own_keys = dict(self._keys)  # Without those that a tie lends.
        self._adapter = StoredAdapter(folder, self._model, lambda key: self._matched(key)[0])
        self._unmerged = UnmergedAdapters(self.files, self._model)
        self.unused_keys = [key for key in self.unused_keys if key not in self._unmerged.keys]
        self.has_adapter = bool(self._adapter.files or self._unmerged.keys)
        self.untied = not self._match_ties()
        if self.untied:
            self.config.tie_word_embeddings = False
            self.config.get_text_config().tie_word_embeddings = False
            self._model = build_skeleton(self.config, "cpu", dtype, trust_remote_code)
        self.names = [name for name, _ in self._model.named_parameters()]
        for name in self.names:
            self._check(name)

    @property
    def paths(self) -> list[Path]:
        """Of every file that the values come from."""
        return self.files.paths + (self._adapter.files.paths if self._adapter.files else [])

    def leave_home(self, scratch: str | os.PathLike[str] | None) -> None:
        """Go on reading the same values, whatever is then written to the folder."""
        parent = Path(scratch or scratch_root())
        try:
            kept = OwnFolder(parent, "qrotary-source-")
            self._kept.append(kept)  # Some files may be there even if this fails.
            for files in filter(None, (self.files, self._adapter.files)):
                files.keep_in(kept.path)
        except OSError as error:
            raise InputError(
                f"The model reads weights from {self.folder}, and cannot keep a copy of them in "
                f"{parent}: {error.strerror}. Save to another folder."
            ) from error
        self.home = None

    def skeleton(self, device: torch.device | str) -> Any:
        """A model with this checkpoint's buffers, and Parameters still to be filled."""
        model = build_skeleton(
            copy.deepcopy(self.config), device, self.dtype, self.trust_remote_code
        )
        for name, buffer in model.named_buffers():
            if name in self._keys and name in self._shapes:
                buffer.copy_(self.read(name))
        with contextlib.suppress(OSError, ValueError):  # Optional, and only `generate` reads it.
            model.generation_config = type(model.generation_config).from_pretrained(self.folder)
        return model

    def dense_model(self, device: torch.device | str) -> Any:
        model = self.skeleton(device)
        for name, parameter in model.named_parameters():
            parameter.data = self.read(name).to(device)
        return model

    def read(self, name: str) -> Tensor:
        # A checkpoint that has both holds the same adapters twice.
        adapter = self._adapter if self._adapter.files else self._unmerged
        return adapter.applied(name, self._stored(name))

    def group(self, name: str) -> str:
        """Tensors that were split off one in the file share this."""
        return self._converted.get(name, name)

    def as_stored(self, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """`model`'s tensors under the keys, and in the pieces, that these files have them in."""
        from transformers.core_model_loading import revert_weight_conversion

        stored, rest, aliases = {}, {}, {names[0]: names for names in _aliases(model)}
        for name, values in tensors.items():
            keys = [k for alias in aliases.get(name, [name]) for k in self._own_keys.get(alias, ())]
            if keys and keys[0][1] is None:
                stored.update({key: values for key, _, _ in keys})
            else:
                rest[name] = values
        reverting = copy.copy(model)
        reverting._weight_conversions = [entry for entry in self._conversions if entry.was_used()]
        return {**stored, **revert_weight_conversion(reverting, rest)}

    def _stored(self, name: str) -> Tensor:
        first, dtype = self.group(name), stored_dtype(self._model, name, self.dtype)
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
            raise self._misshapen(name, one_line(error)) from error
        values = values[0] if isinstance(values, list) else values
        if values.shape != self._shapes[name]:
            raise self._misshapen(name, f"shape {tuple(values.shape)}")
        return values.contiguous()

    def prefetch(self, name: str) -> None:
        for key, _, _ in self._keys[self.group(name)]:
            self.files.prefetch(key)

    def close(self) -> None:
        """Let go of mapped pages. A later `read` opens the file again."""
        self.files.close()

    def _matched(self, key: str) -> tuple[str | None, Any, str | None]:
        for name, converter, pattern in (self._rename(key), (key, None, None)):
            prefix = f"{self._model.base_model_prefix}."
            for full in (name, prefix + name, name.removeprefix(prefix)):
                if full in self._shapes:
                    return full, converter, pattern
        return None, None, None

    def _match_keys(self) -> None:
        for key in sorted(self.files.shapes, key=_natural):
            name, converter, pattern = self._matched(key)
            if name is None:
                self.unused_keys.append(key)
                continue
            self._keys[name].append((key, converter, pattern))
            targets = converter.target_patterns if converter else []
            for target in targets[1:]:
                self._converted[name.replace(targets[0], target)] = name

    def _match_ties(self) -> bool:
        """Tied Parameters may be stored under either name. False if they turn out unequal."""
        hold = True
        for names in _aliases(self._model):
            stored = [name for name in names if name in self._keys]
            for name in names if stored else ():
                self._keys.setdefault(name, self._keys[stored[0]])
            own = names if stored and any(map(self._adapter.changes, names)) else stored
            if len(own) > 1 and not torch.equal(*map(self.read, own[:2])):
                hold = False
        return hold

    def _check(self, name: str) -> None:
        keys = self._keys.get(self.group(name))
        if not keys:
            raise InputError(
                f"The checkpoint in {self.folder} lacks the tensor {name}. Check that its "
                "config.json belongs to these weights, and that every shard is there."
            )
        for key, _, _ in keys if self._model.get_parameter(name).is_floating_point() else ():
            if self._is_quantized(key):
                raise InputError(
                    f"{self.folder} is quantized already: {key} holds {self.files.dtypes[key]} "
                    "codes. Give the full-precision model."
                )
        shapes = [self.files.shapes[key] for key, _, _ in keys]
        if keys[0][1] is None:
            if shapes[0] != self._shapes[name]:
                raise self._misshapen(name, f"shape {shapes[0]}")
        elif len(keys[0][1].target_patterns) == 1:
            if (total := sum(map(math.prod, shapes))) != self._shapes[name].numel():
                raise self._misshapen(name, f"{total:,} values in {len(keys)} tensors")

    def _is_quantized(self, key: str) -> bool:
        """FP8 with no scale anywhere is only a narrow dtype."""
        if _FP8.match(self.files.dtypes[key]):
            return any("scale" in other for other in self.unused_keys)
        return bool(_INTEGERS.match(self.files.dtypes[key]))

    def _misshapen(self, name: str, found: str) -> InputError:
        return InputError(
            f"The tensor {name} should have shape {tuple(self._shapes[name])}, but {self.folder} "
            f"gives {found}. Check that its config.json belongs to these weights."
        )


def _aliases(model: nn.Module) -> list[list[str]]:
    """Each Parameter's names."""
    aliases: dict[nn.Parameter, list[str]] = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    return list(aliases.values())


def _renamer(model: Any) -> tuple[list[Any], Any]:
    """The tables, and a function from a file's key to (the name in the model, its converter or
    None, the pattern that matched)."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # transformers 4, beside MS-AMP, names tensors as its files do.
        return [], lambda key: (key, None, None)
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}

    def rename(key: str) -> tuple[str, Any, str | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters)
        return name, by_pattern.get(pattern), pattern

    return mapping, rename


def _natural(key: str) -> list[str]:
    """Expert 2 before expert 10."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


# Special tokens that pretraining never saw, such as a base model's end of turn.
#
# Their rows of the head are alike, so no hidden state makes one of them likelier than the others,
# and a model with a frozen head can never learn to write them. So each gets a row of its own before
# training, and the blocks learn to point at that.

# Of the median row's norm. Trained rows of close tokens lie several times further apart.
_ALIKE = 0.05


def untrained(
    weights: PretrainedWeights, tokens: Sequence[int], stops: Collection[int]
) -> list[int]:
    """Those of `tokens` whose row is like another's. It does no harm if two `stops` share one."""
    name = _head_name(weights.skeleton("cpu")) if tokens else None
    if name is None:
        return []
    rows = weights.read(name)
    tokens = [token for token in tokens if token < len(rows)]
    distances = torch.cdist(rows[tokens], rows, compute_mode="donot_use_mm_for_euclid_dist")
    near = distances <= _ALIKE * rows.norm(dim=1).median()
    alike = ({*row.nonzero().flatten().tolist()} for row in near)
    return [t for t, a in zip(tokens, alike, strict=True) if len(a) > 1 and not a <= {*stops}]


class RenewedWeights(PretrainedWeights):
    """With new rows of the head for `tokens`. The same weights always get the same rows."""

    def __init__(self, folder: Path, tokens: Sequence[int], trust_remote_code: bool) -> None:
        self.tokens: Sequence[int] = ()  # Opening the files reads tied weights as they are.
        super().__init__(folder, trust_remote_code=trust_remote_code)
        self.tokens = tokens

    def read(self, name: str) -> Tensor:
        values = self.original(name)
        if not self.tokens or name not in self._head_names:
            return values
        values = values.clone()  # It may be mapped from the file.
        values[list(self.tokens)] = _new_rows(values, self.tokens)
        return values

    def new_rows(self) -> dict[int, Tensor]:
        if not self.tokens:
            return {}
        head = self.read(min(self._head_names))
        return {token: head[token].clone() for token in self.tokens}

    def original(self, name: str) -> Tensor:
        return super().read(name)

    @functools.cached_property
    def _head_names(self) -> set[str]:
        model = self.skeleton("cpu")
        head = model.get_output_embeddings().weight
        return {name for name, p in model.named_parameters(remove_duplicate=False) if p is head}


def _new_rows(rows: Tensor, tokens: Sequence[int]) -> Tensor:
    """Each moves in a random direction, by half of a usual row's distance from the mean one.

    So a trained row that another token's was copied from keeps what it had learned.
    NumPy's sums and this generator's stream are the same whatever the threads and the release.
    """
    sample = rows[:: max(1, len(rows) // 4096)].double().numpy()
    distance = np.median(np.sqrt(np.square(sample - sample.mean(axis=0)).sum(axis=1))) / 2
    ways = np.stack([np.random.RandomState(t).standard_normal(rows.shape[1]) for t in tokens])
    ways /= np.sqrt(np.square(ways).sum(axis=1, keepdims=True))
    return rows[list(tokens)] + torch.from_numpy(distance * ways).to(rows.dtype)


def _head_name(model: Any) -> str | None:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return next((name for name, p in model.named_parameters() if p is head), None)
