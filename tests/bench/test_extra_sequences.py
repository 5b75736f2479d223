"""More held-out sequences are evaluated for a run that the first ones leave undecided."""

import numpy as np
import pytest

import qrotary_bench as qr
from qrotary_bench.reports.records import read_records

pytestmark = pytest.mark.usefixtures("forked_workers")
QUICK = {"model": "tiny", "steps": 4, "seq_len": 16, "eval_sequences": 6, "device": "cpu"}


def test_only_an_undecided_run_evaluates_them_and_its_later_seeds_follow(tmp_path):
    options = {"backends": "fp16,bnb-fp4", "tolerance": 0.01, "timing_runs": 1, **QUICK}
    summary = qr.compare(out=tmp_path, **options).summary
    assert summary["loss_outcome"][1] == "equivalent"
    assert list(summary["compared_sequences"]) == [6, 6, 24]
    dense, _, fp4 = (record.heldout for record in read_records(tmp_path))
    sums = [np.sum(each.export_loss_sums + each.extra_loss_sums) for each in (fp4, dense)]
    tokens = sum(dense.tokens + dense.extra_tokens)
    assert summary["loss_delta"][2] == pytest.approx((sums[0] - sums[1]) / tokens)

    qr.compare(out=tmp_path, seeds="0,1", **options)
    counts = [len(record.heldout.extra_tokens) for record in read_records(tmp_path)]
    assert counts == [18, 0, 18] * 2
