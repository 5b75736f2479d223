"""Sweeps transformers' causal language models. Usage: model_classes.py [MODEL_TYPE...]

It fails if one differs from the unmodified model, loses a tensor, or ends in a traceback.
"""

import collections
import gc
import sys
import tempfile
import traceback
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
import model_sweep


def main(kinds):
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    counts = collections.Counter()
    gc.freeze()  # A run collects garbage often, and scanning every import takes seconds.
    for kind in kinds or model_sweep.KINDS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result, cause = model_sweep.outcome(kind, Path(folder))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                result = "FAILED"
                cause = f"{' '.join(repr(error).split())[:300]} at {place.name}: {place.line}"
        counts[result] += 1
        if cause:
            print(f"{kind}: {result}. {cause}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
