import copy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import Net, changed, error, hf_model, loss_of, snapshot, tokens, train, uncalibrated
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from user_loops import make_trainer

import qrotary_bench as qr
from qrotary_bench.models.files import load_tree

_RENAMED = hasattr(TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if _RENAMED else "gradient_checkpointing"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(out, resume=None, kind="llama", **details):
    torch.manual_seed(0)
    model = hf_model(kind, vocab_size=257, attention_dropout=0.1)
    trainer, rotation = make_trainer(out, model=model, **details)
    before = snapshot(model)
    qr.attach_trainer(trainer, rotation)
    trainer.train(resume_from_checkpoint=resume)
    return before, model


@uncalibrated
@pytest.mark.parametrize(
    "details",
    [
        {},
        {"bf16": True, CHECKPOINTING: True, "gradient_accumulation_steps": 2},
        {"backend": "msamp-fp8:scaling=delayed", "optim": "adamw_bnb_8bit"},
        {"backend": "gptq-int8", "optim": "adafactor"},
        {"backend": {"*.q_proj": "int8", "*.mlp.*": "msamp-fp8:scaling=delayed", "*": "gptq-int8"}},
        {"kind": "mixtral"},
        {"kind": "gpt_neox"},
        {"trl": True, "bf16": True},
    ],
    ids=str,
)
def test_every_block_trains_and_a_resumed_run_equals_an_unbroken_one(details):
    if details.get("trl"):
        pytest.importorskip("trl")
    before, whole = trained("whole", **details)
    assert changed(before, whole) == {name for name in before if ".layers." in name}
    _, resumed = trained("resumed", "whole/checkpoint-4", **details)
    assert not changed(snapshot(whole), resumed)
    assert not changed(snapshot(whole), AutoModelForCausalLM.from_pretrained("whole/checkpoint-12"))


@pytest.mark.parametrize("blocks", [0, 1])
def test_adapters_resume_exactly_and_are_in_whatever_is_saved(blocks):
    details = {"options": {"adapter_rank": 4, "active_blocks": blocks}, "backend": "dense"}
    before, whole = trained("whole", **details, **{CHECKPOINTING: True})
    assert {name for name in before if ".adapter." in name} <= changed(before, whole)
    _, resumed = trained("resumed", "whole/checkpoint-4", **details, **{CHECKPOINTING: True})
    assert not changed(snapshot(whole), resumed)
    whole.save_pretrained("merged")
    assert not list(Path("whole").rglob("adapter_*"))
    with pytest.raises(ValueError, match="model_type"):
        AutoModelForCausalLM.from_pretrained("whole/checkpoint-12/resume")
    qr.save_rotary(qr.load_rotary("whole/checkpoint-12", "dense", device="cpu")[0], "again")
    for folder in ("merged", "again", "whole/checkpoint-12"):
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        assert loss_of(loaded).item() == pytest.approx(loss_of(whole.eval()).item(), rel=1e-6)


def test_the_best_checkpoint_comes_back_and_the_source_may_be_deleted_or_overwritten():
    hf_model().save_pretrained("out/checkpoint-0")
    model, rotation = qr.load_rotary("out/checkpoint-0", "fp16", interval=1, adapter_rank=2)
    options = {"save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "save_total_limit": 1}
    options.update(load_best_model_at_end=True, greater_is_better=True)  # So the first is best.
    arguments = TrainingArguments("out", max_steps=3, learning_rate=1e-2, use_cpu=True, **options)
    rows, seen = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2, []
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)

    class Saved(TrainerCallback):
        def on_save(self, *args, **kwargs):
            seen.append(snapshot(model))

    trainer.add_callback(Saved())
    qr.attach_trainer(trainer, rotation)
    trainer.train()
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-1"]
    assert changed(seen[-1], model) and not changed(seen[0], model)


def test_saving_into_a_checkpoint_of_release_bbff008_applies_the_adapters_once():
    shutil.copytree(Path(__file__).with_name("format-1-bbff008") / "checkpoint-4", "old")
    first, runs = qr.load_rotary("old", "dense", device="cpu")[0].eval(), []
    before = loss_of(first).item()
    for _ in range(2):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("old"))
        trainer, rotation = make_trainer("out", "dense", model, {"adapter_rank": 2}, max_steps=6)
        qr.attach_trainer(trainer, rotation)
        trainer.train(resume_from_checkpoint="old")
        runs.append(snapshot(model))
        if len(runs) == 1:
            pytest.importorskip("peft")
            applied = loss_of(AutoModelForCausalLM.from_pretrained("old")).item()
            assert applied == pytest.approx(before, rel=1e-6)
            with pytest.warns(UserWarning, match="adapter_"):
                trainer.save_model("old")
    assert not changed(runs[0], model)
    loaded = AutoModelForCausalLM.from_pretrained("old")
    assert loss_of(loaded).item() == pytest.approx(loss_of(model.eval()).item(), rel=1e-6)
    shutil.rmtree("old/resume")
    with pytest.raises(qr.InputError, match=r"\.adapter\.down"):
        trainer.train(resume_from_checkpoint="old")


def test_a_checkpoint_of_release_bbff008_opens_whole_and_resumes():
    """It was saved with adapters, one step into the second active period. Never make it again."""
    stored, found = Path(__file__).with_name("format-1-bbff008") / "checkpoint-4", {}
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(stored))
    options = {"adapter_rank": 2, "active_blocks": 1}
    trainer, rotation = make_trainer("out", model=model, options=options, max_steps=6)

    class Resumed(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            found.update(weights=snapshot(model), rotation=rotation.state_dict())
            found["optimizer"] = copy.deepcopy(trainer.optimizer.state_dict()["state"])

    trainer.add_callback(Resumed())
    qr.attach_trainer(trainer, rotation)
    trainer.train(resume_from_checkpoint=str(stored))
    weights, moments = load_file(stored / "model.safetensors"), torch.load(stored / "optimizer.pt")
    torch.testing.assert_close(found["weights"], weights, atol=0, rtol=0)
    torch.testing.assert_close(found["optimizer"], moments["state"], atol=0, rtol=0)
    state = load_tree(stored / "rotation-0.safetensors")
    assert all(found["rotation"][key] == state[key] for key in ("active", "visits", "steps"))
    assert trainer.state.global_step == 6 and rotation.passes == 1
    assert {name for name in weights if ".adapter." in name} < changed(weights, model)


def test_adapters_alone_need_the_trainer_attached():
    trainer, _ = make_trainer("out", options={"adapter_rank": 2, "active_blocks": 0}, max_steps=1)
    with pytest.raises(qr.InputError, match="attach_trainer"):
        trainer.train()


def test_with_every_block_active_it_is_the_plain_trainer():
    model = hf_model().requires_grad_(False)
    model.model.layers.requires_grad_(True)
    for each in (model, plain := copy.deepcopy(model)):
        trainer, rotation = make_trainer("out", "dense", each, {"active_blocks": 3})
        rotation.unwrap() if each is plain else qr.attach_trainer(trainer, rotation)
        trainer.train()
    assert not changed(snapshot(plain), model)


@pytest.mark.parametrize("mistake", ["nothing", "unattached optimizer", "another optimizer"])
def test_a_trainer_that_would_train_a_part_raises_before_its_first_step(mistake):
    trainer, rotation = make_trainer("out")
    optimizer, before = torch.optim.AdamW(rotation.parameters()), snapshot(trainer.model)
    if mistake == "unattached optimizer":
        trainer.optimizer = optimizer
    elif mistake == "another optimizer":
        rotation.attach(optimizer)
    del rotation
    with pytest.raises(qr.InputError, match="attach_trainer"):
        trainer.train()
    assert not changed(before, trainer.model)


def test_only_an_optimizer_that_lacks_some_blocks_raises():
    model, other = Net(), Net()
    rotation = qr.rotate(model, "fp16")
    loss_of(model).backward()
    partial = torch.optim.SGD(p for p in model.parameters() if p.requires_grad)
    with pytest.raises(qr.InputError, match=r"\b1\b.*\b4 blocks"):
        partial.step()
    torch.optim.SGD(other.parameters()).step()
    torch.optim.SGD(rotation.parameters()).step()  # To rotate by advance().
    rotation.unwrap()
    partial.step()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_rotation_that_never_moves_warns_once(by_hand, recwarn):
    model = Net()
    rotation = qr.rotate(model, "fp16", interval=2)
    optimizer = torch.optim.SGD(rotation.parameters())
    train(model, optimizer, 2)
    if by_hand:
        rotation.advance()
    train(model, optimizer, 5)
    assert sum("advance()" in str(warning.message) for warning in recwarn) == (not by_hand)


def test_other_set_ups_that_cannot_work():
    trainer, rotation = make_trainer("out", max_steps=6)
    with pytest.raises(qr.InputError, match="model_init"):
        qr.attach_trainer(trainer, qr.rotate(hf_model(), "fp16"))
    qr.attach_trainer(trainer, rotation)
    with pytest.raises(qr.InputError, match="attached"):
        qr.attach_trainer(trainer, rotation)
    with pytest.raises(qr.InputError, match=r"interval\D+2\b"):
        trainer.train()

    trained("out")
    Path("out/checkpoint-4/rotation-0.safetensors").unlink()
    with pytest.raises(qr.InputError, match=r"rotation-0\.safetensors.*load_rotary"):
        trained("out", "out/checkpoint-4")
    pytest.importorskip("trl")
    with pytest.raises(qr.InputError, match="embeddings='dense'"):
        trained("sft", trl=True, bf16=False, options={"embeddings": "packed"})


def test_embeddings_get_the_32_bit_state_that_the_trainer_gives_them():
    model, options = hf_model(vocab_size=256), {"embeddings": "rotate", "order": "ascending"}
    trainer, rotation = make_trainer("out", "fp16", model, options, optim="adamw_bnb_8bit")
    qr.attach_trainer(trainer, rotation)
    optimizer = trainer.create_optimizer()
    train(model, optimizer, 1)
    states = [
        optimizer.state[m.weight]["state1"] for m in (model.model.embed_tokens, model.lm_head)
    ]
    assert [state.dtype for state in states] == [torch.float32, torch.uint8]


@pytest.mark.parametrize("has_classifier", [False, True])
def test_with_lora_alone_peft_loads_the_saved_adapter(has_classifier):
    peft = pytest.importorskip("peft")
    options = {"adapter_rank": 4, "active_blocks": 0, "adapter_alpha": 3, "adapter_targets": "mlp"}
    base = hf_model()
    if has_classifier:
        base = AutoModelForSequenceClassification.from_config(base.config).eval()
    trainer, rotation = make_trainer("out", "dense", copy.deepcopy(base), options, max_steps=4)
    if has_classifier:
        trainer.train_dataset = [{**row, "labels": 1} for row in trainer.train_dataset]
    qr.attach_trainer(trainer, rotation)
    trainer.train()
    qr.save_rotary(trainer.model, "adapter", adapter=True)
    before, trained = base(tokens()).logits, trainer.model.eval()(tokens()).logits
    loaded = peft.PeftModel.from_pretrained(base, "adapter")(tokens()).logits
    assert error(loaded, trained) < 1e-5 < 0.01 < error(before, trained)
    with pytest.raises(qr.InputError, match="already"):
        qr.save_rotary(trainer.model, "adapter", adapter=True)


def test_an_adapter_is_not_saved_as_the_whole_of_a_rotation():
    trainer, _ = make_trainer("out", options={"adapter_rank": 4})
    with pytest.raises(qr.InputError, match="active_blocks=0"):
        qr.save_rotary(trainer.model, "adapter", adapter=True)
    assert not Path("adapter").exists()
