"""`estimate` and `pick` with offloaded activations."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hf_config

import qrotary_bench as qr
from qrotary_bench.planning.longest import longest_fitting

LLAMA_8B = Path(__file__).parents[1] / "benchmarks/llama_8b.json"
DEEP = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 6}
DEEP |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**20}
ONE_ROW = {"batch_size": 1, "gpu": "4090", "backends": "bnb-nf4:double_quant=true"}
PICK = {**ONE_ROW, "baselines": [], "active_blocks": 0, "adapter_rank": 4, "embeddings": "dense"}


@given(st.integers(1, 10**6), st.integers(0, 10**5), st.sampled_from([0.5, 1, 2]))
def test_the_longest_row_is_found_within_a_percent(longest, fixed, power):
    asked = set()

    def load(length):
        asked.add(length)
        return (fixed + length**power) / (fixed + (longest + 0.5) ** power)

    found = longest_fitting(load, 2 * 10**6)
    assert found is None if longest < 16 else 0.99 * longest <= found <= longest
    assert len(asked) <= (6 if power == 1 else 60)


@pytest.mark.parametrize(("tokens", "active_blocks"), [(80_000, 0), (50_000, 1)])
def test_llama_3_8b_fits_a_4090(tokens, active_blocks):
    options = {"seq_len": tokens, "active_blocks": active_blocks, "adapter_rank": 32}
    row = qr.estimate(LLAMA_8B, **ONE_ROW, **options, offload_activations=True).iloc[0]
    assert row["fits"]
    assert row["offloaded_bytes"] == pytest.approx(32 * tokens * 4096 * 4, rel=0.03)
    assert row["peak_rss_bytes"] > row["offloaded_bytes"] + row["master_bytes"]


def test_pick_offloads_only_if_it_must_and_else_gives_the_longest_row():
    def pick(tokens, **options):
        return qr.pick_backend(hf_config(**DEEP), "5GiB", seq_len=tokens, **PICK, **options)

    assert not pick(2000).offload_activations
    with pytest.raises(qr.UnavailableError) as refusal:
        pick(60_000)
    longest = int(re.search(r"--seq-len (\d+)", str(refusal.value))[1])
    choice = pick(longest)
    assert choice.offload_activations and choice.checkpointing
    assert choice.host_bytes > 6 * longest * 4096 * 4
    assert "--offload-activations" in choice.train_command.split()
    assert "offload_activations=True" in choice.python
    assert choice.need_bytes > 0.98 * choice.budget_bytes
    with pytest.raises(qr.UnavailableError) as refusal:
        pick(longest, host_memory=str(choice.host_bytes - 2**29))
    assert 2000 < int(re.search(r"--seq-len (\d+)", str(refusal.value))[1]) < longest
