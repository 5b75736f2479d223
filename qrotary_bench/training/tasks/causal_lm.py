"""A Hugging Face causal language model, trained on sequences of tokens."""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only

from qrotary_bench.data.corpus import (
    PAD,
    Batch,
    DataAmount,
    Layout,
    SequenceReader,
    StoredSplit,
    Vocabulary,
    write_splits,
)
from qrotary_bench.data.reading import ReadOptions, Rules, format_summary
from qrotary_bench.data.sources import BUILT_IN_EXAMPLES_FILE
from qrotary_bench.errors import InputError, oom_message
from qrotary_bench.files import BUILT_IN_EXAMPLES, hash_files
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import Precision
from qrotary_bench.machine.distributed import env_world_size
from qrotary_bench.machine.host import disk_shortfall
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.models.export import write_random_model
from qrotary_bench.models.pretrained_weights import (
    PretrainedWeights,
    ReinitializedWeights,
    find_untrained_tokens,
)
from qrotary_bench.models.served.weights import CALIBRATION_TOKENS
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.training.checkpointing import checkpoint_layers
from qrotary_bench.training.loss import NextTokenLoss
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.settings import DataSettings, RunSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tiling import LONG_ROW_TOKENS, tile_blocks

_MAX_FLOPS = {"cpu": 1e13, "cuda": 1e15}  # More than any run's forward passes reach.
_LEGACY_TOKENS_PER_SECOND = {"cpu": 5_000, "cuda": 200_000}


class CausalLmInputs:
    """The `TaskInputs` of a language model: it finds the model and tokenizes the data.

    `earlier` is the record of a run that this one continues or joins. Without one, `date` is the
    day that a chat template takes for today.
    """

    def __init__(
        self,
        settings: RunSettings,
        earlier: Mapping[str, Any] | None = None,
        date: str | None = None,
    ) -> None:
        self._settings, self._rules = settings, Rules(date=date) if date else Rules()
        trust, weights = settings.trust_remote_code, not settings.dry_run
        # Legacy: a config.json, or `tiny`, meant random weights even if real ones lay there.
        was_random = bool(earlier and earlier["model"].get("pretrained") is False)
        self.model = ModelChoice.find(settings.model, trust, weights, settings.revision, was_random)
        self.model.check_length(settings.seq_len)
        self._seq_len = settings.seq_len  # If 0, it becomes the longest row's length.
        self._special: list[int] = []  # The special tokens that carry loss in the data.
        self._untrained: list[int] = []  # Those of them that the model was never trained on.
        self.empty_model = build_empty_model(self.model.config, trust_remote_code=trust)

    def write_data(
        self, folder: Path, wanted: int | None, earlier: dict[str, Any] | None
    ) -> dict[str, Any]:
        settings, rules = self._settings, Rules.from_summary(earlier) if earlier else self._rules
        limit, rules = reading_rules(self.model, settings, rules)
        reader = functools.partial(
            open_reader, self.model, limit, settings.read_options(), rules=rules
        )
        training = reader(training_data(self.model, settings, earlier))
        held_out = reader(settings.eval_data, held_out=True) if settings.eval_data else None
        # Legacy: under version 1, `train` set a validation split aside too.
        validate = settings.can_sweep_lr or rules.version == 1
        amount = None if wanted is None else self._amount(wanted, rules)
        num_held_out, pool = settings.eval_sequences, (earlier or {}).get("pool")
        data = write_splits(folder, training, held_out, amount, num_held_out, validate, pool)
        self._seq_len = settings.seq_len or data["longest"]
        # A resumed run must start from the same head, however much more it reads.
        self._special = earlier.get("special_tokens", []) if earlier else training.special_targets()
        return {**data, "special_tokens": self._special} if self._special else data

    def write_model(self, folder: Path) -> dict[str, Any]:
        """Write the weights only if they are random. Pretrained ones are read where they are."""
        model, trust = self.model, self._settings.trust_remote_code
        weights = PretrainedWeights(self.weights_folder(folder), trust_remote_code=trust)
        if model.pretrained:
            self._untrained = find_untrained_tokens(weights, self._special, model.stop_tokens())
        return {
            **({"renewed_tokens": self._untrained} if self._untrained else {}),
            "digest": hash_files(weights.paths),
            "parameters": self._num_parameters,
            "pretrained": model.pretrained,
            "byte_tokens": model.uses_byte_tokenizer,
            "config_digest": model.config_digest(),
            "commit": model.commit,
        }

    def weights_folder(self, folder: Path) -> Path:
        """Return where the weights are, after writing random ones into `folder`."""
        model, path = self.model, self._model_path(folder)
        if not model.pretrained:
            nbytes = self._num_parameters * model.dtype.itemsize
            if shortfall := disk_shortfall(folder.parent, nbytes):
                raise InputError(
                    f"The random weights need {shortfall}. Give a --master-dir on a larger disk."
                )
            write_random_model(model.config, path, self._settings.trust_remote_code)
        return path

    @property
    def _num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.empty_model.parameters())

    def describe(self, data: dict[str, Any]) -> str:
        text = " ".join([*self.model.notes(), format_summary(data)])
        if not self._untrained:
            return text
        tokens = ", ".join(self.model.tokenizer().decode([token]) for token in self._untrained)
        return (
            f"{text}\nThis model was never trained on {tokens}. So that it can learn to "
            "write them, each gets a new row in the head, which is saved with the model."
        )

    def spec(self, folder: Path, seed: int = 0) -> TaskSpec:
        path, trust = self._model_path(folder), self._settings.trust_remote_code
        layout: Layout = "joined" if self._settings.can_be_padding_free else "masked"
        return task_spec(path, folder, self._seq_len, trust, layout, self._untrained)

    def _amount(self, wanted: int, rules: Rules) -> DataAmount:
        """Return `wanted` rows, or for 0 more than the time budget can use, so that none repeat."""
        if wanted:
            return DataAmount(wanted)
        settings, ranks = self._settings, env_world_size()
        seconds, device = settings.time_budget or 0, str(settings.device).partition(":")[0]
        if rules.version < 3:  # Legacy: the assumed speed did not depend on the model.
            speed = _LEGACY_TOKENS_PER_SECOND[device] * ranks
            return DataAmount(int(seconds * speed / settings.seq_len))
        config, weights = self.model.config.get_text_config(), self.empty_model.num_parameters()
        # In a mixture of experts a token uses only some weights, but at least the attention's.
        if any("expert" in name for name, _ in self.empty_model.named_parameters()):
            weights = config.num_hidden_layers * config.hidden_size**2
        return DataAmount(tokens=int(seconds * ranks * _MAX_FLOPS[device] / (2 * weights)))

    def _model_path(self, folder: Path) -> Path:
        model = self.model
        return model.folder if model.pretrained and model.folder else folder / "model"


class CausalLm:
    """The `Task` of a language model. `weights` also has a `config` and `trust_remote_code`.

    `data` is the folder of the splits, which a dry run lacks. `chunked` and `sized_for` go to
    `NextTokenLoss`. `joined` is the layout of ragged batches, if the model needs no padding.
    """

    has_kl = True

    def __init__(
        self,
        weights: Any,
        seq_len: int,
        precision: Precision,
        data: Path | None = None,
        chunked: bool | None = None,
        sized_for: str | None = None,
        joined: Layout = "joined",
    ) -> None:
        self.weights, self._seq_len, self._data = weights, seq_len, data
        self._precision, self._chunked, self._sized_for = precision, chunked, sized_for
        self._preferred_layout = joined
        self.split = functools.cache(self._open_split)

    def loss(self, model: Any) -> NextTokenLoss:
        loss = NextTokenLoss(model, self._precision, self._chunked, self._sized_for)
        self._chunked = loss.chunked  # Finding it out takes two forwards.
        return loss

    def enable_checkpointing(self, model: Any, offloader: Offloader | None = None) -> None:
        checkpoint_layers(model, offloader)
        device_type = self._sized_for or next(model.parameters()).device.type
        tile_blocks(model, device_type, small=offloader is not None)

    def reference_model(self, device: torch.device) -> Any:
        tile_blocks(model := self.weights.empty_model(device), device.type, small=True)
        return model

    def training_batch(self, seed: int, start: int, size: int) -> Batch:
        return self._with_layout(self.split("train").shuffled_batch(seed, start, size))

    def held_out(self, split: str, size: int) -> list[Batch]:
        """Build the batches on each call. Cached, they would count in a CPU's peak memory."""
        return [*map(self._with_layout, self.split(split).batches_in_order(size))]

    def largest_batch(self, size: int) -> Batch:
        """Return full rows with loss on every token, laid out as ragged if the data is."""
        rows = self._random_rows(size, self._seq_len)
        if self._data and not self.split("train").has_short_rows():
            return self._with_layout(Batch.from_rows(rows))
        if self._layout != "masked":
            ragged = Batch.from_rows(rows)._replace(lengths=(self._seq_len,) * size)
            return self._with_layout(ragged)
        if size > 1:  # A mask takes memory only if it hides something.
            rows[-1, -1] = PAD
        return Batch.from_rows(rows)

    def smallest_batch(self) -> Batch:
        """Return 8 tokens, or with experts a full row, so that it reaches every expert."""
        has_experts = any("expert" in name for name in self.weights.names)
        length = self._seq_len if has_experts else min(8, self._seq_len)
        return Batch.from_rows(self._random_rows(1, length))

    def calibration(self, seed: int, size: int, rank: int = 0, ranks: int = 1) -> list[Any]:
        """Return rows of unequal length one at a time, so that no padding enters the statistics."""
        longest = self._seq_len or self.split("train").seq_len
        sequences = math.ceil(min(CALIBRATION_TOKENS / longest, len(self.split("train"))))
        inputs: list[Any] = []
        for start in range(0, sequences, size * ranks):
            batch = self.training_batch(seed, start, size * ranks)
            local = slice(rank * size, (rank + 1) * size)
            rows = zip(batch.ids[local], batch.lengths[local], strict=False)
            inputs += [row[None, :length] for row, length in rows] or [batch.ids[local]]
        return inputs

    @functools.cached_property
    def _layout(self) -> Layout:
        supported = supports_padding_free(self.weights.config, self.weights.trust_remote_code)
        return self._preferred_layout if supported else "masked"

    def _with_layout(self, batch: Batch) -> Batch:
        """Give our attention the ragged batches, and those whose mask or scores would be large."""
        is_long = batch.limit > LONG_ROW_TOKENS
        return batch._replace(layout=self._layout) if batch.lengths or is_long else batch

    def _random_rows(self, *shape: int) -> NDArray[np.int32]:
        vocabulary = self.weights.config.get_text_config().vocab_size
        return np.random.RandomState(0).randint(vocabulary, size=shape, dtype=np.int32)

    def _open_split(self, name: str) -> StoredSplit:
        if self._data is None:
            raise RuntimeError("This task was made without data.")
        return StoredSplit(self._data / name, self._seq_len)


def task_spec(
    model: Path,
    data: Path,
    seq_len: int,
    trust_remote_code: bool = False,
    layout: Layout = "joined",
    renewed: Sequence[int] = (),
) -> TaskSpec:
    """Return the spec of a `CausalLm`. The `renewed` tokens get new rows in its head."""
    paths = {"model": str(model.resolve()), "data": str(data)}
    options = {"seq_len": seq_len, "layout": layout, "renewed": list(renewed)}
    arguments = {**paths, **options, "trust_remote_code": trust_remote_code}
    return TaskSpec(f"{__name__}:_open_task", arguments)


def training_data(
    model: ModelChoice, settings: DataSettings, earlier: Mapping[str, Any] | None = None
) -> str | None:
    """Return `--data`, or else the built-in examples' file, or else None for the built-in text.

    The examples are a fine-tune for a pretrained model. The text fills any `--seq-len`, as a
    measurement of memory and speed needs. `earlier` is the `data` of a run that this one joins.
    """
    suits = model.pretrained and not (model.uses_byte_tokenizer or settings.seq_len)
    uses_examples = (
        earlier.get("source") == BUILT_IN_EXAMPLES if earlier else suits and settings.fine_tunes
    )
    return settings.data or (BUILT_IN_EXAMPLES_FILE if uses_examples else None)


def reading_rules(model: ModelChoice, settings: DataSettings, rules: Rules) -> tuple[int, Rules]:
    """Return the length at which prompts and chats are truncated, and the completed `rules`."""
    if settings.seq_len:
        return settings.seq_len, dataclasses.replace(rules, text_len=None)
    text_len = rules.text_len or min(settings.text_len, model.max_seq_len)
    return model.max_seq_len, dataclasses.replace(rules, text_len=text_len)


def open_reader(
    model: ModelChoice,
    seq_len: int,
    options: ReadOptions,
    data: str | None,
    rules: Rules | None = None,
    held_out: bool = False,
) -> SequenceReader:
    facts = model.vocabulary_size, model.uses_byte_tokenizer, model.name, model.stop_tokens()
    vocabulary = Vocabulary(model.tokenizer(), *facts)
    reader = SequenceReader(data, vocabulary, seq_len, options, rules, held_out)
    if model.pretrained and model.uses_byte_tokenizer:
        reader.stats.warn(
            f"{model.name} has no tokenizer, so the data is read as bytes, which a pretrained "
            "model has most likely never seen. Save its tokenizer into that folder."
        )
    return reader


def _open_task(
    precision: Precision,
    model: str,
    data: str,
    seq_len: int,
    trust_remote_code: bool,
    layout: Layout,
    renewed: list[int],
) -> CausalLm:
    weights = ReinitializedWeights(Path(model), renewed, trust_remote_code)
    return CausalLm(weights, seq_len, precision, Path(data), joined=layout)


# The probe that finds out whether a model can take padding-free batches.

_aten = torch.ops.aten
_PROBE_LENGTHS = (7, 11, 5)
_MAX_FILLED_SIZE, _STAND_IN_RANK, _TOLERANCE = 2**16, 32, 1e-4
_PROBE_RESULTS: dict[str, bool] = {}  # By the model's config.


def supports_padding_free(config: Any, trust_remote_code: bool = False) -> bool:
    """Return whether concatenated rows give the same block outputs, logits and loss as padded ones.

    A recurrence, a convolution or ALiBi carries one row into the next, and some models ignore
    position ids. A model that raises, or a library that is too old, gives False too. The probe
    needs no weights, so it is quick at any size, and the planners and all runs decide alike.
    """
    key = config.to_json_string()
    if key not in _PROBE_RESULTS and compat.HAS_VARLEN_ATTENTION:
        with _disable_current_modes(), torch.random.fork_rng(devices=[]), torch.no_grad():
            model = build_empty_model(copy.deepcopy(config), trust_remote_code=trust_remote_code)
            try:
                with warnings.catch_warnings(), compat.without_autocast():
                    warnings.simplefilter("ignore")
                    _PROBE_RESULTS[key] = all(error < _TOLERANCE for error in _differences(model))
            except Exception as error:  # Whatever a model raises here, padding is right for it.
                if oom_message(error):
                    raise
                _PROBE_RESULTS[key] = False
    return _PROBE_RESULTS.get(key, False)


def _differences(model: Any) -> list[float]:
    """Return the relative differences from a padded forward. The import needs a recent torch."""
    from qrotary_bench.training.padding_free import RowLayout, run_padding_free

    torch.default_generator.manual_seed(0)
    _fill_small_parameters(model)
    rows = RowLayout.of(_PROBE_LENGTHS, max(_PROBE_LENGTHS), torch.device("cpu"), fused=True)
    mask = torch.arange(max(_PROBE_LENGTHS)) < torch.tensor(_PROBE_LENGTHS)[:, None]
    ids = torch.randint(3, min(256, model.config.get_text_config().vocab_size), mask.shape) * mask
    labels = ids.masked_fill(~mask, -100)
    labels[:, 0] = -100
    outputs: list[Tensor] = []
    for block in find_blocks(model).values():
        block.register_forward_hook(
            lambda _, __, out: outputs.append(tree_flatten(out)[0][0].clone())
        )
    with _WithoutWeights():
        masked = model(input_ids=ids, attention_mask=mask.long(), labels=labels, use_cache=False)
    padded, outputs[:] = [*outputs, masked.logits], []
    with _WithoutWeights(shift_length=sum(_PROBE_LENGTHS)):
        unpadded = run_padding_free(model, ids, rows, labels=rows.concatenate(labels))
    both = zip([*outputs, unpadded.logits], padded, strict=True)
    pairs = [(a[0], b[mask]) for a, b in both if b.shape[:2] == mask.shape]
    pairs += [(unpadded[name], masked[name]) for name in masked if name.endswith("loss")]
    return [((a - b).norm() / b.norm()).item() for a, b in pairs]


def _fill_small_parameters(model: Any) -> None:
    """Give small Parameters random values. Zeros would hide a leak, and large biases drown it."""
    for name, parameter in model.named_parameters():
        is_small = parameter.dim() < 2 or parameter.numel() <= _MAX_FILLED_SIZE
        if is_small and parameter.is_floating_point():
            values = torch.randn(parameter.shape)
            if values.dim() > 1:
                parameter.data = values * values.shape[-1] ** -0.5
            else:
                parameter.data = values / 8 + ("bias" not in name)


class _WithoutWeights(TorchDispatchMode):
    """Makes each unfilled matrix of an empty model act as a fixed random one of low rank.

    A model that counts positions itself may use them only far into a sequence, as Llama 4 does to
    scale its queries. To expose that in a short probe, an `arange` of `shift_length` starts far in.
    """

    def __init__(self, shift_length: int | None = None) -> None:
        super().__init__()
        self._shift_length, self._factors = shift_length, functools.cache(_random_factors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket
        if op is _aten.convolution and args[1].shape[-1] > 1:
            # That decides it, and the state-space scan that follows one can take gigabytes.
            raise NotImplementedError("A convolution reaches into the previous row.")
        if op is _aten.embedding and _is_unfilled(args[0]):
            table, up = self._factors(257, args[0].shape[1])
            return table[args[1] % 257] @ up * 16
        if op in (_aten.mm, _aten.bmm, _aten._grouped_mm) and _is_unfilled(args[1]):
            return self._matmul(*args[:2])
        if op is _aten.addmm and _is_unfilled(args[2]):
            return args[0] + self._matmul(*args[1:3])
        if op in (_aten.index, _aten.index_select, _aten.clone) and _is_unfilled(args[0]):
            on_meta = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
            return torch.zeros(()).expand(func(*on_meta).shape)  # Such as the chosen experts.
        result = func(*args, **(kwargs or {}))
        is_positions = op is _aten.arange and len(result) == self._shift_length
        return result + 2**20 if is_positions else result

    def _matmul(self, left: Tensor, unfilled: Tensor) -> Tensor:
        down, up = self._factors(*unfilled.shape[-2:])
        return (left.float() @ down @ up).to(left.dtype)


def _is_unfilled(tensor: Tensor) -> bool:
    single = tensor.untyped_storage().nbytes() == tensor.element_size()
    return single and tensor.is_floating_point() and tensor.numel() > 1


def _random_factors(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Return two low-rank factors whose product keeps the magnitude of what it multiplies."""
    generator = torch.Generator().manual_seed(rows + columns)
    down = torch.randn(rows, _STAND_IN_RANK, generator=generator) * rows**-0.5
    return down, torch.randn(_STAND_IN_RANK, columns, generator=generator) * _STAND_IN_RANK**-0.5
