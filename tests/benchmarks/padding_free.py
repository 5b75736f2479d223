"""Padding-free batches. Usage: padding_free.py classes | padding_free.py speed ROWS.jsonl

`classes` tries each causal language model of transformers, tiny and with random weights, on longer
rows than the built-in check uses. It fails if one that passes that check differs from the
unmodified model. `speed` trains LoRA on `int8`, padding-free and with a mask, in interleaved steps.
"""

import collections
import copy
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
import model_sweep
import runs

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.training.loop import History
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.padding_free import RowLayout, run_padding_free
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.tasks.causal_lm import supports_padding_free

LENGTHS = (20, 9, 33, 14)


@torch.no_grad()
def outcome(kind):
    try:
        model = model_sweep.tiny_model(kind).eval()
        apart = supports_padding_free(copy.deepcopy(model.config))
    except Exception:
        return "not built"
    if not apart:
        return "masked"
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(3, 250, mask.shape) * mask
    original = model(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits[mask]
    ours = run_padding_free(model, ids, RowLayout.of(LENGTHS, 64, ids.device, fused=True)).logits[0]
    return "padding-free" if (ours - original).norm() < 1e-5 * original.norm() else "DIFFERS"


def classes():
    found = collections.defaultdict(list)
    for kind in model_sweep.KINDS:
        found[outcome(kind)].append(kind)
    for result, kinds in found.items():
        print(f"{result} ({len(kinds)}): {' '.join(kinds)}")
    return int("DIFFERS" in found)


def speed(data):
    options = {"seq_len": 512, "batch_size": 8, "adapter_rank": 16, "active_blocks": 0, "steps": 12}
    with tempfile.TemporaryDirectory() as folder:
        inputs = runs.prepared(Path(folder), data=data, master_dir=folder, **options)
        histories, steps = {"joined": History(), "masked": History()}, []
        for layout, history in histories.items():
            task = inputs.task.open(inputs.placement.precision)
            task._layout = layout
            spec, update = RunSpec.parse("int8"), UpdateSettings(optimizer="adamw", lr=5e-4)
            run = TrainingRun(task, spec, inputs.settings, inputs.placement, update, 0)
            run.warm_up()
            steps.append(run.train(history))
        collections.deque(zip(*steps, strict=True), 0)
    for layout, history in histories.items():
        print(f"{layout}: {history.tokens_per_s:.0f} tokens/s, {history.padding_share:.0%} padding")
    print(f"ratio: {histories['joined'].tokens_per_s / histories['masked'].tokens_per_s:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    sys.exit({"classes": classes, "speed": speed}[sys.argv[1]](*sys.argv[2:]))
