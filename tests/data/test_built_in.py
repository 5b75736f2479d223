"""The data that needs no download, and which of the two a run gets."""

import ast
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.data.sources import BUILT_IN_EXAMPLES_FILE as EXAMPLES
from qrotary_bench.files import BUILT_IN_EXAMPLES, BUILT_IN_TEXT
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.planning.settings import MixSettings
from qrotary_bench.training.tasks.causal_lm import training_data


def test_each_answer_describes_its_prompt_and_none_repeats():
    rows = [*map(json.loads, Path(EXAMPLES).read_text().splitlines())]
    for row in rows:
        assert f"symbol: {ast.parse(row['prompt']).body[0].name}\n" in row["answer"]
    purposes = {row["answer"].partition("purpose: ")[2] for row in rows}
    assert len(rows) == len(purposes) == len({row["prompt"] for row in rows}) >= 10 * 48


@pytest.mark.parametrize(
    ("settings", "pretrained", "earlier", "expected"),
    [
        (CompareSettings(), True, None, EXAMPLES),
        (TrainSettings(), True, None, EXAMPLES),
        (CompareSettings(data="mine.csv"), True, None, "mine.csv"),
        (CompareSettings(seq_len=1024), True, None, None),
        (CompareSettings(), False, None, None),
        (MixSettings(), True, None, None),
        (TrainSettings(), True, {"source": BUILT_IN_TEXT}, None),
        (TrainSettings(), True, {"source": BUILT_IN_EXAMPLES}, EXAMPLES),
    ],
)
def test_a_fine_tune_gets_the_examples_and_a_stored_run_keeps_its_own(
    settings, pretrained, earlier, expected
):
    model = SimpleNamespace(pretrained=pretrained, uses_byte_tokenizer=False)
    assert training_data(model, settings, earlier) == expected
