"""Sharded gloo ranks on loopback, in the user's own loop, against runs that are not sharded."""

import pytest
import torch
from sharded_loops import distance, fine_tune, init_group, mean_error, on_ranks, save_base
from support import VARIANTS

MODES = [{}, {"adapter_rank": 3, "active_blocks": 0}, {"adapter_rank": 3}]
CASES = [
    {"backend": {"*.down_proj": "bnb-nf4:double_quant=true", "*.0.*": "dense", "*": "fp16"}},
    {"adapter_rank": 3, "checkpointing": "offload", "accumulate": 2, "interval": 2, "steps": 3},
    {"active_blocks": 2, "churn": 0.5, "master": "host", "skip": "*.o_proj", "train": "model.norm"},
    {"base": "chunks", "backend": "gptq-int8", "master": "none", "embeddings": "packed"},
    {"base": "gpt2", "embeddings": "rotate"},
    {"base": "experts"},
    {"base": "experts", "adapter_rank": 3, "checkpointing": True},
    {"skip": "model.layers.3"},  # Its backward reaches no sharded block.
]


@pytest.mark.parametrize(("count", "machines"), [(2, 1), (3, 1), (4, 1), (4, 2)])
def test_rotation_adapters_and_both_end_with_the_weights_of_one_process(count, machines):
    save_base(num_hidden_layers=2)
    cases = [{**mode, "interval": 1, "steps": 3} for mode in MODES]
    calls = [(fine_tune, f"ranks{i}", case, count // machines) for i, case in enumerate(cases)]
    on_ranks(count, *calls, machines=machines)
    for i, case in enumerate(cases):
        fine_tune(f"one{i}", case)
        assert mean_error(f"ranks{i}", f"one{i}") < 1e-7, case
        assert distance(f"ranks{i}", f"one{i}") < 5e-3, case


def test_so_do_three_ranks_under_other_options_and_models(small_tiles):
    save_base("gpt2", "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    save_base("llama", "chunks", vocab_size=2051)
    save_base("mixtral", "experts", intermediate_size=52)
    cases = [{"backend": "fp16", "interval": 1, **case} for case in CASES]
    on_ranks(3, *[(fine_tune, f"three{i}", case) for i, case in enumerate(cases)])
    for i, case in enumerate(cases):
        # A weight that lies between two of a coarse format's values may round to either.
        limit = 2e-5 if case["backend"] == "fp16" else 5e-3
        fine_tune(f"one{i}", case)
        assert distance(f"three{i}", f"one{i}", case.get("base", "base")) < limit, case


def test_under_every_format_two_ranks_end_as_if_each_had_the_whole_model():
    """A format that scales activations sees its rank's batch, so one process is no oracle."""
    save_base(num_hidden_layers=2)
    cases = [{"backend": name} for name in VARIANTS if "gptq" not in name]
    cases += [{"active_precision": "fp8"}, {"autocast": torch.bfloat16, "checkpointing": True}]
    cases.append({"backend": "int8", "compiled": "eager"})
    calls = [
        (
            fine_tune,
            f"{shard}{i}",
            {**case, "shard": shard, "interval": 1, "steps": 2, "norm": torch.inf},
        )
        for i, case in enumerate(cases)
        for shard in (True, False)
    ]
    on_ranks(2, (init_group,), *calls)
    for i, case in enumerate(cases):
        assert distance(f"True{i}", f"False{i}") == 0, case
