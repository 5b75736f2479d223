"""The KL divergence of gptq-int4, with and without calibration. Usage: calibration.py"""

import tempfile
import warnings
from pathlib import Path

from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.machine.devices import FP32
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.training.inputs import prepare, resolve_placement
from qrotary_bench.training.loop import evaluate
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.settings import RunSettings

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*no calibration data")
    with tempfile.TemporaryDirectory() as folder:
        inputs = prepare(*resolve_placement(RunSettings(device="cpu", seq_len=128)), Path(folder))
        task, rotation = inputs.task.open(FP32), inputs.settings.rotation()
        dense = task.loss(task.weights.dense_model("cpu"))
        for name, calibration in (("uncalibrated", None), ("calibrated", task.calibration(0, 2))):
            rotary = RotaryModel(
                task.weights.empty_model("cpu"), as_backend_map("gptq-int4"), rotation
            )
            RotaryMethod(rotary, task.weights, calibration).freeze_all()
            scores = evaluate(task.loss(rotary.model), task.held_out("heldout", 2), reference=dense)
            print(f"{name}: KL {scores.kl:.3f}")
