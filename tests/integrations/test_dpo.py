"""TRL's `DPOTrainer`, with the rotating model as its own reference."""

import math
from pathlib import Path

import pytest
import torch
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.memory import AllocationLog
from qrotary_bench.models.choice import byte_tokenizer

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(trl.DPOConfig, name)
)
LORA = {"adapter_rank": 2, "active_blocks": 0, "adapter_dropout": 0.5}


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8}
    hf_model(vocab_size=257, initializer_range=0.05, **sizes).bfloat16().save_pretrained("base")
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "nay"} for n in range(4)]
    datasets.Dataset.from_list(pairs).save_to_disk("pairs")  # So that TRL's cache persists.


def dpo_trainer(model, reference=None, **arguments):
    arguments = {"precompute_ref_log_probs": True, "max_steps": 1, "save_steps": 0, **arguments}
    arguments.update(use_cpu=True, bf16=False, logging_steps=1, disable_tqdm=True)
    arguments[CHECKPOINTING] = True
    arguments.update(per_device_train_batch_size=2, learning_rate=1e-3)
    arguments["save_strategy"] = "steps" if arguments["save_steps"] else "no"
    data, config = datasets.load_from_disk("pairs"), trl.DPOConfig("out", **arguments)
    data = data if reference is None else data.to_iterable_dataset()
    return trl.DPOTrainer(
        model, reference, args=config, train_dataset=data, processing_class=byte_tokenizer()
    )


def trained(backend, options, resume=None, **arguments):
    model, rotation = qr.load_rotary("base", backend, **options)
    trainer = dpo_trainer(model, **arguments)
    qr.attach_trainer(trainer, rotation)
    trainer.train(resume)
    return [entry for entry in trainer.state.log_history if "rewards/margins" in entry]


@pytest.mark.parametrize("options", [LORA, {"adapter_rank": 2, "interval": 1, "active_blocks": 2}])
def test_the_first_margin_is_zero_and_a_resumed_run_keeps_its_reference(options):
    dpo_trainer(qr.load_rotary("base", "int8", **options)[0])  # Its cache must not be taken.
    log = trained("bnb-nf4", options, max_steps=4, save_steps=2)
    assert log[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-4) and log[-1]["loss"] < 0.65
    resumed = trained("bnb-nf4", options, "out/checkpoint-2", max_steps=4, save_steps=2)
    assert resumed[-1]["rewards/margins"] == log[-1]["rewards/margins"]


def test_the_peak_holds_one_quantized_model():
    def peak_and_size(blocks):
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": blocks}
        hf_model(vocab_size=257, **sizes).bfloat16().save_pretrained("base")
        with AllocationLog(torch.device("cpu")) as log:
            trained("bnb-nf4", LORA)
        return sum(log.peak().values()), Path("base/model.safetensors").stat().st_size

    (peak, size), (deeper_peak, deeper_size) = map(peak_and_size, (2, 10))
    bits_per_weight = 16 * (deeper_peak - peak) / (deeper_size - size)
    assert 4.5 < bits_per_weight < 9  # NF4 has 4.5, and the adapters and activations the rest.


def test_a_dense_reference_of_the_same_checkpoint_is_refused():
    model, rotation = qr.load_rotary("base", "bnb-nf4", **LORA)
    trainer = dpo_trainer(model, precompute_ref_log_probs=False)
    with pytest.raises(qr.InputError, match="precompute_ref_log_probs=True"):
        qr.attach_trainer(trainer, rotation)
    trainer.args.sync_ref_model, trainer.ref_model = True, hf_model(vocab_size=257)
    with pytest.raises(qr.InputError, match="sync_ref_model"):
        qr.attach_trainer(trainer, rotation)


def test_a_streamed_dataset_takes_a_second_quantized_model():
    (model, rotation), (reference, _) = (
        qr.load_rotary("base", "bnb-nf4", **LORA) for _ in range(2)
    )
    trainer = dpo_trainer(model, reference, precompute_ref_log_probs=False, max_steps=2)
    qr.attach_trainer(trainer, rotation)
    trainer.train()
    first, second = (entry["rewards/margins"] for entry in trainer.state.log_history[:2])
    assert first == pytest.approx(0, abs=1e-5) and second > 1e-3
