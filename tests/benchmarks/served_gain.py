"""How much of a fine-tune's gain is left in the quantized folder that is served.

    python tests/benchmarks/served_gain.py gsm8k.jsonl [--seeds 0,1,2] [--steps 20] [--jobs 2]

Every arm trains SmolLM2-135M on the same batches, with `compare`'s defaults. Each served loss is
stock transformers' on the written folder, except QLoRA's, which PEFT merges in memory.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from serving import stock_loss

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.finetune.export import run_export
from qrotary_bench.finetune.results import heldout_bytes
from qrotary_bench.finetune.settings import ExportSettings, TrainSettings
from qrotary_bench.machine.cpu_matmul import one_library
from qrotary_bench.models.export import Origin, export_model
from qrotary_bench.options import build_settings
from qrotary_bench.progress import SilentListener
from qrotary_bench.training.inputs import prepare, resolve_adapter_rank, resolve_placement
from qrotary_bench.training.loop import History
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.spec import baseline_class

FORMATS = ("gptq-int4", "nvfp4", "fp8-rowwise")
ARMS = [*FORMATS, "lora", "qlora", *(f"{name}:active_blocks=0" for name in FORMATS)]


def trained(arm, seed, arguments, scratch):
    """Return the run, and its held-out loss as it trains, before and after."""
    options = {"data": arguments.data, "steps": arguments.steps, "seeds": seed}
    options.update(eval_sequences=arguments.sequences, master_dir=str(scratch))
    settings = resolve_adapter_rank(build_settings(TrainSettings, options))
    settings, placement = resolve_placement(settings)
    spec = RunSpec.parse(arm, is_baseline="lora" in arm)
    inputs = prepare(settings, placement, scratch)
    lr = baseline_class(spec).lr if spec.is_baseline else inputs.learning_rates(spec)[0]
    task, update = inputs.task.open(placement.precision), UpdateSettings.of(inputs.settings, lr)
    run = TrainingRun(task, spec, inputs.settings, placement, update, seed)
    (scratch / "heldout.jsonl").write_bytes(heldout_bytes(task.held_out("heldout", 1)))
    run.method.freeze_all()
    before = run.evaluate().loss
    run.method.resume()
    for _ in run.train(History()):
        pass
    run.method.freeze_all()
    return run, before, run.evaluate().loss


def served_losses(arm, run, arguments, scratch):
    """Yield each format that the arm is served in, with the loss."""
    weights, heldout = run.task.weights, scratch / "heldout.jsonl"
    if arm == "qlora":
        for layer in [module for module in run.method.model.modules() if hasattr(module, "merge")]:
            layer.merge()  # As merge_and_unload does.
        yield "bnb-nf4", run.evaluate().loss
        return
    if arm != "lora":
        Origin(weights, run.method.model).attach(run.method.model)
        calibration = run.task.calibration(0, 1)
        qr.save_rotary(run.method.model, scratch / "out", quantized=True, calibration=calibration)
        yield arm.partition(":")[0], stock_loss(scratch / "out", heldout)
        return
    origin = Origin(weights, model := weights.empty_model("cpu"))
    export_model(model, run.method.exported_weight, scratch / "merged", torch.float32, origin)
    origin.copy_files(scratch / "merged")
    for name in FORMATS:
        options = {"backend": name, "data": arguments.data, "out": str(scratch / name)}
        options["eval_sequences"] = arguments.sequences  # So that it calibrates on none of them.
        settings = build_settings(ExportSettings, options)
        run_export(str(scratch / "merged"), settings, SilentListener())
        yield name, stock_loss(scratch / name, heldout)


def measure(arm, seed, arguments):
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, multiprocessing.cpu_count() // arguments.jobs))
    with tempfile.TemporaryDirectory() as scratch, one_library("cpu"):
        run, before, after = trained(arm, seed, arguments, Path(scratch))
        served = list(served_losses(arm, run, arguments, Path(scratch)))
    shared = {"arm": arm, "seed": seed, "before": before, "trained": after}
    rows = [{**shared, "format": name, "served": loss} for name, loss in served]
    print(*map(json.dumps, rows), sep="\n", flush=True)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--arms", default=",".join(ARMS))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--sequences", type=int, default=24)
    parser.add_argument("--jobs", type=int, default=1)
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    runs = [(arm, int(s)) for arm in arguments.arms.split(",") for s in arguments.seeds.split(",")]
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs, context) as pool:
        futures = [pool.submit(measure, *run, arguments) for run in runs]
        table = pd.DataFrame([row for future in futures for row in future.result()])
    # A format's gain counts from the quantized original, which our own arm measures.
    starts = table[table["arm"] != "lora"].groupby("format")["before"].mean()
    start = table["before"].where(table["arm"] != "lora", table["format"].map(starts))
    table["kept"] = (start - table["served"]) / (start - table["trained"])
    figures = {**dict.fromkeys(("before", "trained", "served"), "mean"), "kept": ["mean", "min"]}
    print(table.groupby(["format", "arm"], sort=False).agg(figures).round(3).to_string())


if __name__ == "__main__":
    main()
