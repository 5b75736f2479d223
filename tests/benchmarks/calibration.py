"""KL from the dense model, of gptq-int4 with and without calibration. Usage: calibration.py"""

import tempfile
import warnings
from pathlib import Path

from qrotary_bench.backends.registry import get_backend
from qrotary_bench.bench import quality
from qrotary_bench.bench.defaults import with_device
from qrotary_bench.bench.rotary_method import RotaryMethod
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.workspace import prepare
from qrotary_bench.loss import NextTokenLoss
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.sequences import Sequences

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*no calibration data")
    with tempfile.TemporaryDirectory() as folder:
        workspace = prepare(with_device(CompareSettings(device="cpu")), Path(folder))
        training, heldout = (Sequences(Path(folder) / name, 128) for name in ("train", "heldout"))
        checkpoint, rotation = Checkpoint(workspace.model_folder), workspace.settings.rotation()
        dense = NextTokenLoss(checkpoint.dense_model("cpu"), None)
        batches = [training.shuffled(0, start, 2).ids for start in range(0, 32, 2)]
        for name, calibration in (("rounded", None), ("calibrated", batches)):
            assembly = Assembly(checkpoint.skeleton("cpu"), get_backend("gptq-int4"), rotation)
            RotaryMethod(assembly, checkpoint, calibration).freeze_all()
            loss = NextTokenLoss(assembly.model, None)
            scores = quality.evaluate(loss, heldout.in_order(2), lambda: None, dense)
            print(f"{name}: KL {scores.kl:.3f}")
