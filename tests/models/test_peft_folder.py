"""The exported LoRA adapter folder, as the real PEFT reads it."""

import shutil

import pytest
import torch
import transformers
from model_sweep import assert_close, load_plain, logits, tiny_model

import qrotary_bench as qr
from qrotary_bench.models.export import Origin
from qrotary_bench.models.peft import write_adapter

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "ignore:.*exclude_")


def exported(kind, folder, **options):
    """Return the checkpoint's class, the model with adapters, and the notes on their folder."""
    (whole := tiny_model(kind)).save_pretrained(folder / "in")
    options.update(adapter_rank=2, active_blocks=0, device="cpu")
    model, rotation = qr.load_rotary(folder / "in", "dense", **options)
    for parameter in rotation.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    config = Origin.of(model).weights.config
    return type(whole), model, write_adapter(model, folder / "adapter", None, None, config)


@pytest.mark.parametrize("kind", ["gpt_oss", "laguna", "llama4", "qwen3_5_moe"])
def test_every_kind_of_export_gives_the_same_logits(kind, tmp_path):
    named, model, _ = exported(kind, tmp_path)
    expected, original = logits(model), load_plain(tmp_path / "in")
    assert (logits(original) - expected).abs().max() > 0.01
    whole = [] if named is type(original) else [named.from_pretrained(tmp_path / "in")]
    for base in (original, *whole):
        assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), expected)
    qr.save_rotary(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "merged")
    for folder in ("ours", "merged"):
        assert_close(logits(load_plain(tmp_path / folder)), expected)
    shutil.copytree(tmp_path / "adapter", tmp_path / "in", dirs_exist_ok=True)
    # The legacy layout of a Trainer checkpoint, with unmerged adapters.
    transformers.PreTrainedModel.save_pretrained(
        model, tmp_path / "unmerged", save_original_format=False
    )
    for folder in ("in", "unmerged"):
        assert_close(logits(qr.load_rotary(tmp_path / folder, "dense", device="cpu")[0]), expected)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize(
    ("kind", "glob"), [("mamba", "*.out_proj"), ("inkling2_text", "*.weight_proj")]
)
def test_where_peft_fails_a_note_gives_a_remedy_that_works(kind, glob, tmp_path):
    (note,) = exported(kind, tmp_path / "whole")[2]
    assert "PEFT" in note and f"--skip '{glob}'" in note
    _, model, notes = exported(kind, tmp_path, skip=glob)
    loaded = peft.PeftModel.from_pretrained(load_plain(tmp_path / "in"), tmp_path / "adapter")
    assert_close(logits(loaded), logits(model))
    assert not notes
