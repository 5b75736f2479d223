"""Sharded gloo ranks on loopback, in the user's own loop, against runs that are not sharded."""

import torch
from sharded_loops import distance, fine_tune, init_group, on_ranks, save_base
from support import VARIANTS

CASES = [
    {"backend": "bnb-blockwise"},
    {"backend": {"*.down_proj": "bnb-nf4:double_quant=true", "*.0.*": "dense", "*": "fp16"}},
    {"adapter_rank": 3, "checkpointing": "offload", "accumulate": 2},
    {"adapter_rank": 3, "active_blocks": 0},
    {"active_blocks": 2, "churn": 0.5, "master": "host", "skip": "*.o_proj", "train": "model.norm"},
    {"base": "chunks", "backend": "gptq-int8", "master": "none", "embeddings": "packed"},
    {"base": "gpt2", "embeddings": "rotate"},
    {"base": "experts"},
    {"base": "experts", "adapter_rank": 3, "checkpointing": True},
    {"skip": "model.layers.3"},  # Its backward reaches no sharded block.
]


def test_three_ranks_end_with_the_weights_of_one_process(small_tiles):
    save_base("gpt2", "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    save_base("llama", "chunks", vocab_size=2051)
    save_base("mixtral", "experts", intermediate_size=52)
    cases = [{"backend": "fp16", **case} for case in CASES]
    on_ranks(3, *[(fine_tune, f"three{i}", case) for i, case in enumerate(cases)])
    for i, case in enumerate(cases):
        # A weight that lies between two of a coarse format's values may round to either.
        limit = 2e-5 if case["backend"] == "fp16" else 5e-3
        fine_tune(f"one{i}", case)
        assert distance(f"three{i}", f"one{i}", case.get("base", "base")) < limit, case


def test_under_every_format_two_ranks_end_as_if_each_had_the_whole_model():
    """A format that scales activations sees its rank's batch, so one process is no oracle."""
    cases = [{"backend": name} for name in VARIANTS if "gptq" not in name]
    cases += [{"active_precision": "fp8"}, {"autocast": torch.bfloat16, "checkpointing": True}]
    calls = [
        (fine_tune, f"{shard}{i}", {**case, "shard": shard, "interval": 1})
        for i, case in enumerate(cases)
        for shard in (True, False)
    ]
    on_ranks(2, (init_group,), *calls)
    for i, case in enumerate(cases):
        assert distance(f"True{i}", f"False{i}") == 0, case
