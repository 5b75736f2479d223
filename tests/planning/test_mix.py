"""`mix`, against the original models in float64."""

import collections
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from model_sweep import tiny_model
from runs import rotary_step
from support import hf_model
from torch.overrides import TorchFunctionMode

import qrotary_bench as qr
from qrotary_bench.memory import AllocationLog, StepMeter
from qrotary_bench.planning.mix import TrialRunner
from qrotary_bench.training.tasks.causal_lm import CausalLm

pytestmark = pytest.mark.filterwarnings("ignore:.*no calibration data")

SMALL = {"seq_len": 24, "sequences": 2, "eval_sequences": 2, "device": "cpu"}
FLAGS = ["--model", "tiny", *(f"--{k.replace('_', '-')}={v}" for k, v in SMALL.items())]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def used_batches(monkeypatch):
    """The batches that `mix` asked its task for."""
    batches = collections.defaultdict(list)
    for name in ("training_batch", "held_out"):
        real = getattr(CausalLm, name)

        def spy(*args, name=name, real=real):
            batches[name].append(real(*args))
            return batches[name][-1]

        monkeypatch.setattr(CausalLm, name, spy)
    return batches


def save_model(kind="llama", **fields):
    model = hf_model(kind, vocab_size=300, initializer_range=0.2, **fields)
    model.save_pretrained("model")
    return model


def fake_quantize(spec, weight):
    backend, weight = qr.get_backend(spec), weight.detach().float().contiguous()
    return backend.unpack(backend.pack(weight), weight.shape, torch.float32).double()


class SensitivityOracle(TorchFunctionMode):
    """Sums how quantizing each weight would change the loss, to first order, by position."""

    def __init__(self, model, spec):
        super().__init__()
        self.names = {p.untyped_storage().data_ptr(): n for n, p in model.named_parameters()}
        self.spec, self.sums = spec, collections.Counter()

    def __torch_function__(self, function, types, args, kwargs=None):
        out = function(*args, **kwargs or {})
        if function in (F.linear, F.embedding, torch.addmm):
            x, weight = (args[1], args[2].t()) if function is torch.addmm else args[:2]
            name = self.names[weight.untyped_storage().data_ptr()]
            layer = F.embedding if function is F.embedding else F.linear
            change = layer(x, fake_quantize(self.spec, weight) - weight).detach()
            out.register_hook(lambda grad: self.add(name, (grad * change).sum(-1).abs()))
        return out

    def add(self, name, sizes):
        self.sums[name] += (sizes + (-sizes).exp() - 1).sum().item()


@pytest.mark.parametrize(
    ("kind", "fields", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"embeddings": "packed"}),
        ("gpt2", {}, {}),
        ("mixtral", {"num_local_experts": 4}, {}),
    ],
)
def test_each_sensitivity_matches_the_original_models(kind, fields, options, used_batches):
    model = save_model(kind, **fields).double()
    model.config._experts_implementation = "eager"
    mix = qr.mix_backends("model", backends="mxfp4,dense", bytes_per_weight=1, **SMALL, **options)
    assert mix.matrices["layer"].str.contains("experts").any() == (kind == "mixtral")
    batches = [batch for batch in used_batches["training_batch"] if len(batch.ids) == 1][-2:]
    with SensitivityOracle(model, "mxfp4") as oracle:
        for batch in batches:
            logits = model(batch.ids).logits[0, batch.label_positions]
            F.cross_entropy(logits, batch.targets, reduction="sum").backward()
    ours = mix.matrices.set_index(["backend", "layer"])["sensitivity"]
    terms = sum(batch.num_loss_terms for batch in batches)
    exact = {name: oracle.sums[name] / terms for name in ours["mxfp4"].index}
    assert dict(ours["mxfp4"]) == pytest.approx(exact, rel=2e-3) and min(exact.values()) > 0
    assert (ours["dense"] == 0).all()
    assert ("model.embed_tokens.weight" in exact) == bool(options)
    assert any("--embeddings packed" in note for note in mix.notes) == bool(options)


def test_the_file_quantizes_a_model_to_the_bytes_and_the_kl_that_were_printed(used_batches):
    exact, mixed = save_model().double(), hf_model(vocab_size=300).double()
    mix = qr.mix_backends("model", bytes_per_weight=0.75, out="plan.json", **SMALL)
    assert json.loads(Path("plan.json").read_text()) == mix and len(set(mix.values())) == 2
    small, large, row_of_mix = mix.summary.to_dict("records")
    assert (
        0.72 < row_of_mix["bytes_per_weight"] <= 0.75
        and large["kl"] < row_of_mix["kl"] < small["kl"]
    )
    row = qr.estimate("model", backends="plan.json", device="cpu", seq_len=24).iloc[0]
    assert row["frozen_bytes_per_param"] == pytest.approx(row_of_mix["bytes_per_weight"])

    state = exact.state_dict()
    for name in set(mix.matrices["layer"]):
        state[name] = fake_quantize(mix.get(name, mix["*"]), state[name])
    mixed.load_state_dict(state)
    (batch,) = used_batches["held_out"][-1]
    logs = (
        m(batch.ids).logits.flatten(0, 1)[batch.label_positions].log_softmax(1)
        for m in (mixed, exact)
    )
    kl = F.kl_div(*logs, reduction="batchmean", log_target=True)
    assert row_of_mix["kl"] == pytest.approx(kl.item(), rel=1e-3)
    chosen_on = {tuple(batch.ids[0].tolist()) for batch in used_batches["training_batch"]}
    assert not chosen_on & {*map(tuple, batch.ids.tolist())}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"backends": "gptq-int4,example-int8,te-fp8:scaling=delayed,mxfp8"}),
        ("llama", {"backends": "mxfp4:operands=all,int8", "compute_dtype": "bf16"}),
        ("llama", {"backends": "nvfp4,int8", "embeddings": "packed", "skip": "*.k_proj"}),
        ("qwen2_moe", {"backends": "bnb-nf4,fp8-rowwise"}),
    ],
)
def test_any_formats_mix_and_the_map_loads(kind, options, plugins):
    save_model(kind)
    mix = qr.mix_backends("model", bytes_per_weight=0.9, **SMALL, **options)
    assert (mix.matrices["sensitivity"] > 0).all() and mix.summary["kl"].gt(0).all()
    assert mix.summary["bytes_per_weight"].iloc[-1] <= 0.9 and len(set(mix.values())) > 1
    same = {key: options[key] for key in ("embeddings", "skip") if key in options}
    for backend_map in (mix, mix.path):
        rotation = qr.load_rotary("model", backend_map, device="cpu", **same)[1]
        assert all(spec.split(":")[0] in repr(rotation) for spec in mix.values())


def test_mix_takes_less_memory_than_training_under_the_larger_format(monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 10}
    hf_model(vocab_size=3000, **sizes).save_pretrained("model")
    options, cpu, real = {"seq_len": 64, "device": "cpu"}, torch.device("cpu"), TrialRunner.run
    with AllocationLog(cpu) as log:
        step, batches = rotary_step(Path("model"), "bnb-blockwise", checkpointing=True, **options)
        for count in step.method.activate_worst_cases(0):
            StepMeter(step, log).run_steps(batches, count, lambda: None)
    peaks = []

    def logged(*args, **kwargs):
        with AllocationLog(cpu) as trial_log:
            trial = real(*args, **kwargs)
        peaks.append(sum(trial_log.peak().values()))
        return trial

    monkeypatch.setattr(TrialRunner, "run", logged)
    qr.mix_backends("model", bytes_per_weight=0.61, sequences=2, eval_sequences=2, **options)
    assert len(peaks) == 3 and max(peaks) < sum(log.peak().values())


def test_a_budget_that_is_too_small_is_refused_with_one_that_works(cli):
    status, _, err = cli("mix", *FLAGS, "--bytes-per-weight", 0.4, "--out", "plan.json")
    least = re.search(r"--bytes-per-weight ([\d.]*\d)", " ".join(err.split()))[1]
    assert status == 2 and not Path("plan.json").exists() and float(least) == 0.5625
    status, out, _ = cli("mix", *FLAGS, "--bytes-per-weight", least, "--out", "plan.json")
    assert status == 0 and json.loads(Path("plan.json").read_text()) == {"*": "bnb-nf4"}
    notes = [line for line in out.splitlines() if line.startswith("- ")]
    assert all(any(word in note for note in notes) for word in ("bnb-nf4", "random"))

    status, out, _ = cli("mix", *FLAGS, "--bytes-per-weight", 0.7, "--out", "plan.json", "--json")
    answer = json.loads(out)
    assert answer["plan"] == json.loads(Path("plan.json").read_text()) and len(answer["plan"]) > 1
    assert [row["backend"] for row in answer["summary"]] == ["bnb-nf4", "bnb-blockwise", "mix"]
    status, out, _ = cli("mix", *FLAGS, "--bytes-per-weight", 0.7)
    assert answer["matrices"][0]["layer"] in out
    assert all(f"{row['kl']:.3g}" in out for row in answer["summary"])
    (path,) = Path("qrotary-results").iterdir()
    assert json.loads(path.read_text()) == answer["plan"]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"bytes_per_weight": None}, "--bytes-per-weight"),
        ({"backends": "int8,int8"}, "int8.*--backends"),
        ({"backends": "int8,bnb-nf5"}, "bnb-nf5.*bnb-nf4"),
        ({"backends": "int8:adapter_rank=4,bnb-nf4"}, "int8:adapter_rank=4"),
        ({"backends": ["int8", {"*.up_proj": "fp16", "*": "bf16"}]}, r"map.*fp16\+bf16"),
        ({"out": "plan.txt"}, r"--out.*\.json.*plan\.txt"),
        ({"out": "config.json"}, r"config\.json.*map.*--out"),
        ({"out": "settings.json"}, r"settings\.json.*map.*--out"),
        ({"out": "config.json/plan.json"}, r"write.*config\.json/plan\.json.*--out"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, pattern, monkeypatch):
    monkeypatch.delattr(TrialRunner, "run")
    files = {"config.json": '{"hidden_size": 8}', "settings.json": '{"name": "notes"}'}
    for name, text in files.items():
        Path(name).write_text(text)
    with pytest.raises(qr.InputError, match=pattern):
        qr.mix_backends("tiny", **{**SMALL, "bytes_per_weight": 0.8, **options})
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_the_notes_say_what_the_data_lacks(used_batches):
    save_model()
    Path("few.txt").write_text(" ".join(f"Bed {n} is dry." for n in range(12)))
    options = {**SMALL, "sequences": 50, "data": "few.txt", "backends": "gptq-int4,fp16"}
    notes = qr.mix_backends("model", bytes_per_weight=1, **options).notes
    assert all(word in " ".join(notes) for word in ("tokenizer", "calibrated"))
    index = next(i for i, note in enumerate(notes) if "--sequences" in note)
    available, requested = re.findall(r"\d+", notes[index])
    assert re.search(rf"\b{available}\b[^\d,.]*train", " ".join(notes[:index]))
    assert int(available) < int(requested) == 50 and len(used_batches["training_batch"]) < 100


def test_a_model_that_cannot_be_measured_gets_a_message(cli):
    tiny_model("reformer").save_pretrained("model")
    status, _, err = cli("mix", *FLAGS, "--model", "model", "--bytes-per-weight", 0.8)
    assert status == 1 and "backward" in err.lower() and "--seq-len" in err
