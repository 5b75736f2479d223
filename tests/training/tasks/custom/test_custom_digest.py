"""A stored comparison is kept only while its task's digest stays the same.

These digests were computed by release bbff008. Never update them. A whole task's cannot be stored,
because it covers bytecode and torch's own attributes, which differ between versions.
"""

import torch
from support import hf_model
from torch import nn

import qrotary_bench as qr
from qrotary_bench.testing import check_backend
from qrotary_bench.training.tasks.custom.pickling import fingerprint
from qrotary_bench.training.tasks.custom.validation import ensure_blocks

RELEASED_NAMES = """
    Choice InputError Report RotaryLinear Rotation Task UnavailableError attach_trainer compare
    compile_blocks estimate get_backend load_report load_rotary mix_backends next_token_loss
    pick_backend reduce_gradients rotate save_rotary
"""


def test_public_names_keep_their_digest_wherever_they_are_defined():
    public = [*(getattr(qr, name) for name in RELEASED_NAMES.split()), check_backend]
    assert fingerprint(public) == "8d4b9cb5e2c169783bb4eb9f7e040d4a5ccf51b451a67c726f3a85cbc84a7cc5"


def test_plain_values_and_tensors_keep_their_digest():
    batch = {"a": [1, 2.5, None, b"x", ("y",)], "t": torch.arange(3)}
    assert fingerprint(batch) == "0885eabe3ea61b22a41110f76a8af5bee1ea95f81e7ef7d3dfa6d872b3b43569"


def test_the_attribute_that_marks_an_mlps_blocks_keeps_its_spelling():
    """It is set before the model's digest is taken."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 6), nn.Linear(6, 2))
    before = set(vars(model))
    ensure_blocks(model)
    added = {name: value for name, value in vars(model).items() if name not in before}
    assert added == {"marked_blocks": ("0", "1")}


def test_a_generation_config_has_one_digest_whatever_the_process_hashes_it_to():
    config = hf_model().generation_config
    before = fingerprint(config)
    config._original_object_hash = hash("another process")
    assert fingerprint(config) == before
    config.max_length = 7
    assert fingerprint(config) != before
