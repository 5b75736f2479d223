import json
import re
import signal
from pathlib import Path

import pytest
import torch
from forked import command_line, outcome, signal_at, started
from support import error, hf_model, tokens
from transformers import AutoModelForCausalLM

ADAPTERS = ["--adapter-rank", 4, "--steps", 8]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_plain_peft_loads_the_adapter(cli, command, kind):
    peft = pytest.importorskip("peft")
    base = hf_model(kind, vocab_size=257)
    base.save_pretrained("real")
    command += ["--model", "real", "--backend", "bnb-nf4:active_blocks=0", "--out", "out"]
    status, _, err = cli(*command, *ADAPTERS)
    assert status == 0 and re.search("Warning.*--interval", err)
    adapted = AutoModelForCausalLM.from_pretrained("real")
    adapted = peft.PeftModel.from_pretrained(adapted, "out/adapter")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained("out/model")(tokens()).logits
        assert (
            error(adapted(tokens()).logits, logits)
            < 1e-5
            < 0.01
            < error(base(tokens()).logits, logits)
        )
    assert sum(p.stat().st_size for p in Path("out/checkpoints").rglob("masters*")) < 40_000
    before = Path("out/adapter/adapter_model.safetensors").read_bytes()
    assert cli(*command, *ADAPTERS, "--steps", 9, "--resume")[0] == 0
    assert Path("out/earlier/1/adapter/adapter_model.safetensors").read_bytes() == before


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_killed_run_resumes_bit_for_bit(cli, command, blocks):
    command += [*ADAPTERS, "--active-blocks", blocks, "--save-every", 2, "--resume"]
    command += ["--backend", "int8", "--warmup-steps", 3, "--schedule", "cosine"]
    kill = (signal_at, "torch:Tensor.backward", 6, signal.SIGKILL)
    assert outcome(started(kill, (command_line, *command, "--out", "cut")))[0] == -9
    assert "step-000004" in outcome(started((command_line, *command, "--out", "cut")))[1]
    assert outcome(started((command_line, *command, "--out", "whole")))[0] == 0
    for file in ("model/model.safetensors", "adapter/adapter_model.safetensors")[: 2 - blocks]:
        assert Path("cut", file).read_bytes() == Path("whole", file).read_bytes()
    assert Path("whole/adapter").exists() == (not blocks)
    status, _, err = cli(*command, "--out", "cut", "--adapter-rank", 8)
    assert status == 2 and "adapter_rank (4 and 8)" in err


def test_an_error_in_a_new_active_period_keeps_the_adapters_moments(cli, command, monkeypatch):
    command += [*ADAPTERS, "--resume"]
    assert cli(*command, "--out", "whole")[0] == 0
    calls, backward = iter(range(99)), torch.Tensor.backward

    def fails_at_step_4(*args, **kwargs):
        if next(calls) == 3:
            raise MemoryError
        backward(*args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "backward", fails_at_step_4)
    assert [cli(*command, "--out", "cut")[0] for _ in range(2)] == [1, 0]
    records = [json.loads(Path(out, "run.json").read_bytes()) for out in ("cut", "whole")]
    assert len({record["metrics"]["export_loss"] for record in records}) == 1


def test_a_folder_of_that_name_is_left_to_its_owner(cli, command):
    Path("out/adapter").mkdir(parents=True)
    status, _, err = cli(*command, *ADAPTERS, "--active-blocks", 0, "--out", "out")
    assert status == 2 and "adapter" in err and "--out" in err
    assert cli(*command, *ADAPTERS, "--out", "out")[0] == 0 and Path("out/adapter").exists()


def test_the_adapter_and_a_resumed_run_keep_alpha_dropout_and_targets(cli, command):
    peft = pytest.importorskip("peft")
    hf_model(vocab_size=257).save_pretrained("real")
    command += [*ADAPTERS, "--model", "real", "--active-blocks", 0, "--resume"]
    lora = ["--adapter-alpha", 12, "--adapter-dropout", 0.25, "--adapter-targets", "q_proj,*.mlp"]
    assert cli(*command, *lora, "--out", "whole")[0] == 0
    assert cli(*command, *lora, "--out", "cut", "--steps", 3)[0] == 0
    assert cli(*command, "--out", "cut")[0] == 0
    file = "model/model.safetensors"
    assert Path("cut", file).read_bytes() == Path("whole", file).read_bytes()
    adapted = AutoModelForCausalLM.from_pretrained("real")
    adapted = peft.PeftModel.from_pretrained(adapted, "cut/adapter")
    config = adapted.peft_config["default"]
    assert (config.lora_alpha, config.lora_dropout, len(config.target_modules)) == (12, 0.25, 12)
    merged = AutoModelForCausalLM.from_pretrained("cut/model")
    assert error(adapted(tokens()).logits, merged(tokens()).logits) < 1e-5
    assert "--adapter-alpha 12" in Path("cut/model/README.md").read_text()
    status, _, err = cli(*command, "--out", "cut", "--adapter-alpha", 8)
    assert status == 2 and "adapter_alpha (12.0 and 8.0)" in err
