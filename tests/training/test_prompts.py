"""Which prompts the checks generate from, and how they are batched."""

import numpy as np
from support import hf_config

from qrotary_bench.data.corpus import write_rows
from qrotary_bench.training.generation import Request, batch_requests, held_out_prompts
from qrotary_bench.training.settings import RunSettings


def test_a_chat_is_asked_for_its_last_answer(tmp_path):
    rows = [[~1, 2, 9, ~3, 4, 9, ~5], [~1, 2, 9, ~3, 4, 5, 6, 7], [1, 2, 3, 9]]
    write_rows(tmp_path / "heldout", (np.array(row, "<i4").tobytes() for row in rows))
    assert held_out_prompts(tmp_path / "heldout", 8, [9]) == [
        ((1, 2, 9, 3), (4,), True, True),
        ((1, 2, 9, 3), (4, 5, 6, 7), True, False),
        ((1, 2), (3,), False, True),
    ]


def test_a_batch_stays_within_the_memory_and_the_models_positions():
    requests = [Request([0] * length, 16 - length) for length in (9, 2, 2, 2, 2, 8)]

    def grouped(positions, **options):
        config = hf_config(max_position_embeddings=positions)
        return list(batch_requests(requests, config, RunSettings(seq_len=16, **options)))

    assert grouped(64, batch_size=1) == [[1, 2, 3], [4, 5], [0]]
    assert grouped(64, batch_size=4) == [[1, 2, 3, 4, 5, 0]]
    assert grouped(16, batch_size=4) == [[1, 2, 3, 4], [5], [0]]
    assert len(grouped(64, batch_size=1, checkpointing=True)) == 6
