"""An export is its original, but for what training changed."""

import json
from pathlib import Path

import pytest
import torch
from chats import PLAIN, chat_tokenizer
from support import hf_model, loss_of, train
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import qrotary_bench as qr

SCALING = {"rope_type": "linear", "factor": 2.0}
KEPT = {
    "LICENSE": "Do as you like.",
    "generation_config.json": '{"eos_token_id":   2}',
    "preprocessor_config.json": "{}",
    "own.py": "from .layers import Layer",
    "layers.py": "Layer = None",
}
LEFT = ("README.md", "rows.jsonl", "train.py", "trainer_state.json", "model.gguf")


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Save `base`, a bf16 model in the spelling of transformers 4, and return its config."""
    monkeypatch.chdir(tmp_path)
    hf_model().bfloat16().save_pretrained("base")
    chat_tokenizer(PLAIN).save_pretrained("base")
    fields = {k: v for k, v in read("base/config.json").items() if not k.startswith(("rope", "dt"))}
    fields.update(rope_theta=50, rope_scaling=SCALING, torch_dtype="bfloat16", do_sample=False)
    fields.update(transformers_version="4.42.3", auto_map={"AutoOther": "own.Model"})
    Path("base/config.json").write_text(json.dumps(fields))
    Path("base/tokenizer_config.json").write_text(json.dumps(read("base/tokenizer_config.json")))
    for name, text in {**KEPT, **dict.fromkeys(LEFT, "{}")}.items():
        Path("base", name).write_text(text)
    return fields


def loaded(**options):
    return qr.load_rotary("base", "fp16", device="cpu", interval=1, **options)


def assert_loads_as(folder, model):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert loss_of(plain).item() == pytest.approx(loss_of(model.eval()).item(), rel=2e-4)


def assert_copied(folder, names):
    for name in names:
        assert Path(folder, name).read_bytes() == Path("base", name).read_bytes(), name
    assert not [name for name in LEFT if Path(folder, name).exists()]


def test_every_way_to_save_keeps_the_originals_files(published):
    model, rotation = loaded(adapter_rank=2)
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer(["a", "bc"], truncation=True, max_length=1)
    qr.save_rotary(model, "rotary")
    model.save_pretrained("plain")
    trainer = Trainer(model, TrainingArguments("run", use_cpu=True), processing_class=tokenizer)
    qr.attach_trainer(trainer, rotation)
    trainer.save_model("trainer")
    of_tokenizer = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    assert_copied("rotary", [*KEPT, *of_tokenizer])
    assert_copied("trainer", [*KEPT, *of_tokenizer])
    assert_copied("plain", ["LICENSE", "generation_config.json", "layers.py"])
    other = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    qr.rotate(other, "fp16")
    qr.save_rotary(other, "rotated")
    for folder in ("rotary", "plain", "rotated"):
        assert read(f"{folder}/config.json") == {**published, "torch_dtype": "float32"}
    assert read("trainer/config.json").keys() == published.keys()
    qr.save_rotary(model, "bf16", dtype=torch.bfloat16)
    assert_copied("bf16", ["config.json"])

    tokenizer.add_tokens(["<new>"])
    trainer.save_model("trainer")
    assert "<new>" in AutoTokenizer.from_pretrained("trainer").get_vocab()


def test_what_the_model_changed_is_written_in_the_originals_spelling(published):
    model, _ = loaded()
    model.config.rope_parameters = {"rope_type": "default", "rope_theta": 7.0}
    model.config.pad_token_id, model.generation_config.eos_token_id = 5, [2, 9]
    qr.save_rotary(model, "out")
    changed = {k: v for k, v in read("out/config.json").items() if published.get(k) != v}
    assert changed.pop("rope_parameters") == model.config.rope_parameters
    assert changed.pop("torch_dtype") == "float32"
    assert changed == {"rope_theta": 7, "rope_scaling": None, "pad_token_id": 5}
    assert read("out/generation_config.json") == {"eos_token_id": [2, 9]}


def test_train_keeps_them_too_but_no_local_path(published, cli, tmp_path):
    paths = {"_name_or_path": str(tmp_path / "first"), "vocab_file": "/srv/v.json"}
    for name in ("config.json", "tokenizer_config.json"):
        Path("base", name).write_text(json.dumps({**read(f"base/{name}"), **paths}))
    model = hf_model(vocab_size=264)
    model.save_pretrained("larger")
    Path("larger/model.safetensors").replace("base/model.safetensors")
    Path("base/config.json").write_text(json.dumps({**read("base/config.json"), "vocab_size": 264}))
    home = tmp_path / "clinic files"
    home.mkdir()
    rows = "".join(f"Patient {n}?,Ill\n" for n in range(30))
    for name in ("rows.csv", "held.csv", "general.csv"):
        (home / name).write_text(f"prompt,answer\n{rows.replace('?', name[0])}")
    (home / "plan.json").write_text('{"*": "fp16"}')
    given = ["--model", tmp_path / "base", "--data", home / "rows.csv", "--out", "out"]
    given += ["--eval-data", home / "held.csv", "--general-data", home / "general.csv"]
    given += ["--backend", home / "plan.json", "--adapter-rank", 2, "--active-blocks", 0]
    given += ["--steps", 1, "--seq-len", 20, "--samples", 1, "--eval-sequences", 1]
    status, _, err = cli("train", *given, "--no-chat-template", "--device", "cpu")
    assert status == 0, err
    cleared = {"_name_or_path": "", "vocab_file": None, "torch_dtype": "float32"}
    assert read("out/model/config.json") == {**read("base/config.json"), **cleared}
    for name in ("tokenizer.json", "chat_template.jinja", "LICENSE"):
        assert Path("out/model", name).read_bytes() == Path("base", name).read_bytes()
    for file in (*Path("out/model").iterdir(), *Path("out/adapter").iterdir()):
        for private in (tmp_path.name, "clinic", "Patient", "/srv"):
            assert private.encode() not in file.read_bytes(), file
    assert "Patient" in Path("out/samples.md").read_text()


@pytest.mark.parametrize("options", [{"adapter_rank": 2, "active_blocks": 0}, {"master": "disk"}])
def test_a_model_keeps_training_after_it_is_saved_over_its_source(published, options):
    results = []
    for in_place in (False, True):
        model, rotation = loaded(**options)
        optimizer = torch.optim.AdamW(rotation.parameters(), lr=1e-2)
        rotation.attach(optimizer)
        for size in ("1GB", "20KB", "1GB"):
            train(model, optimizer, 1)
            model.save_pretrained("base" if in_place else "copy", max_shard_size=size)
            assert_loads_as("base" if in_place else "copy", model)
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_an_adapter_that_was_in_the_folder_is_never_applied(published):
    Path("out").mkdir()
    Path("out/adapter_config.json").write_text("mine")
    model = hf_model()
    rotation = qr.rotate(model, "dense", adapter_rank=2)
    with pytest.raises(qr.InputError, match="adapter"):
        qr.save_rotary(model, "out")
    with pytest.warns(UserWarning, match="adapter_config"):
        model.save_pretrained("out")
    assert_loads_as("out", model)
    assert [file.read_text() for file in Path("out").glob("*.bak")] == ["mine"]
    assert "save_pretrained" not in vars(rotation.unwrap())
