"""A rotation with a backend for each matrix."""

import copy
import fnmatch
import glob
import json

import pytest
import torch
from serving import rounded
from support import (
    Net,
    hf_model,
    needs_new_torch,
    rotating,
    snapshot,
    tokens,
    train,
    uncalibrated,
)

import qrotary_bench as qr
from qrotary_bench.backends.mapping import GlobList, ModelNames
from qrotary_bench.rotary.rotation import driver_of
from qrotary_bench.testing import check_backend

DELAYED = "msamp-fp8:scaling=delayed"


class Halves:
    def pack(self, weight):
        return (weight.half(),)

    def unpack(self, packed, shape, dtype):
        return packed[0].to(dtype)


def round_trip(name, weight):
    backend = qr.get_backend(name)
    return backend.unpack(backend.pack(weight), weight.shape, torch.float32)


def frozen_weights(rotation):
    driver = driver_of(rotation)
    driver.freeze_all()
    return {weight.name: weight for weight in driver.rotary.weights.values()}


def same(one, other):
    return one.keys() == other.keys() and all(map(torch.equal, one.values(), other.values()))


@pytest.mark.parametrize("given", ["dict", "text", "path"])
def test_the_model_computes_with_each_matrix_in_its_own_format(given, tmp_path):
    original, file = hf_model(tie_word_embeddings=True).eval(), tmp_path / "plan.json"
    original.save_pretrained(tmp_path / "model")
    plan = {
        "model.layers.1.mlp.down_proj.weight": "dense",
        "*.down_proj": "mxfp4",
        "lm_head": "bf16",  # It is tied, and its first name is the embedding's.
        "*": "nvfp4",
    }
    file.write_text(json.dumps(plan))
    backend = {"dict": plan, "text": str(file), "path": file}[given]
    model, rotation = qr.load_rotary(tmp_path / "model", backend, device="cpu", embeddings="packed")
    frozen_weights(rotation)
    exact = snapshot(original)
    for name, matrix in original.named_parameters():
        if matrix.dim() == 2 and "1.mlp.down" not in name:
            kind = "mxfp4" if "down" in name else "bf16" if "embed" in name else "nvfp4"
            matrix.data = rounded(kind, exact, name)
    torch.testing.assert_close(model.eval()(tokens()).logits, original(tokens()).logits)


@needs_new_torch
def test_members_may_be_objects_and_experts_go_by_their_module():
    model = hf_model("mixtral")
    before = snapshot(model)
    plan = {"*.experts": qr.get_backend("bf16"), "*.q_proj": Halves(), "*": "dense"}
    weights = frozen_weights(qr.rotate(model, plan))
    assert any("experts" in name for name in weights)
    for name, weight in weights.items():
        dtype = torch.bfloat16 if "experts" in name else torch.half if "q_proj" in name else None
        assert torch.equal(weight.dequantize(), before[name].to(dtype).float())


@uncalibrated
def test_a_calibrating_member_quantizes_as_it_does_alone():
    """The first matrix of the first block has the same inputs under both."""
    original, packed = Net(), []
    for backend in ("gptq-int4", {"*.up": "gptq-int4", "*": "dense"}):
        rotation = qr.rotate(
            copy.deepcopy(original), backend, calibration=tokens(), order="descending"
        )
        packed.append(next(iter(frozen_weights(rotation).values())))
    plain = round_trip("gptq-int4", original.get_parameter(packed[0].name).detach())
    assert torch.equal(packed[0].dequantize(), packed[1].dequantize())
    assert not torch.equal(packed[1].dequantize(), plain)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"adapter_rank": 2}])
def test_a_map_of_one_backend_trains_as_that_backend(options):
    original, ends = Net(), []
    for backend in (DELAYED, {"*.up": DELAYED, "*.fc": DELAYED, "*": "gptq-int4"}):
        model, rotation, optimizer = rotating(
            copy.deepcopy(original), backend, interval=2, **options
        )
        train(model, optimizer, 5)
        assert "'msamp-fp8'" in repr(rotation)
        ends.append(snapshot(rotation.unwrap()))
    assert same(*ends)


@pytest.mark.parametrize("master", ["host", "none"])
def test_a_state_resumes_exactly_and_loads_under_another_map(master):
    plan, options = {"*.up": DELAYED, "*": "nvfp4"}, {"interval": 2, "master": master}
    model, rotation, optimizer = rotating(backend=plan, **options)
    train(model, optimizer, 3)
    saved = copy.deepcopy([each.state_dict() for each in (model, rotation, optimizer)])
    train(model, optimizer, 3, start=3)

    def resumed(backend):
        parts = rotating(backend=backend, **options)
        for part, state in zip(parts, copy.deepcopy(saved), strict=True):
            part.load_state_dict(state)
        return parts

    again, _, optimizer = resumed(plan)
    train(again, optimizer, 3, start=3)
    assert same(again.state_dict(), model.state_dict())
    states = resumed({"*.fc": "fp16", "*": DELAYED})[1].state_dict()["weights"]
    for name, state in saved[1]["weights"].items():
        if ".up." in name:  # Their format is the same, so their scale histories are kept.
            torch.testing.assert_close(states[name]["windows"], state["windows"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("plan", "options", "message"),
    [
        ({"*.dwn_proj": "int8", "*": "fp16"}, {}, r"'\*.dwn_proj'.*'\*.down_proj'"),
        ({"model.layers.0": "int8", "*": "fp16"}, {}, r"'model.layers.0'.*'model.layers.0.\*'"),
        ({"x": "int8", "*": "fp16"}, {}, "'x'.*model.layers.0.self_attn.q_proj.weight"),
        ({"*.mlp.*": "int8"}, {}, r"model.layers.0.self_attn.q_proj.weight.*\b11\b.*'\*'"),
        ({"*": "fp16", "*.up_proj": "int8"}, {}, r"'\*.up_proj'.*'\*'.*mlp.up_proj.weight"),
        ({"*_proj": "fp16", "*.layers.0.*": "dense"}, {}, r"'\*.layers.0.\*'.*'\*_proj'"),
        ('{"*": "fp16:engine=vendor"}:engine=bogus', {}, "engine 'bogus'"),
        ({"lm_head": "int8", "*": "fp16"}, {}, "'lm_head'.*outside the blocks.*embeddings"),
        ({"*.up_proj": "int8", "*": "fp16"}, {"skip": "*.mlp"}, "up_proj.*matched by skip"),
        ({"*norm": "int8", "*": "fp16"}, {}, r"'\*norm'.*not a matrix"),
        (
            {"lm_head": "int8", "*.embed_tokens": "bf16", "*": "fp16"},
            {"embeddings": "packed"},
            r"'\*.embed_tokens'.*'lm_head'.*model.embed_tokens.weight.*lm_head.weight",
        ),
        ({"*": 8}, {}, r"'\*' 8\b"),
        ({8: "int8"}, {}, r"key 8\b"),
    ],
)
def test_a_map_that_does_not_fit_is_refused_before_the_model_changes(plan, options, message):
    model = hf_model(tie_word_embeddings=True)
    modules, before = list(model.modules()), snapshot(model)
    with pytest.raises(qr.InputError, match=message):
        qr.rotate(model, plan, **options)
    assert list(model.modules()) == modules and same(snapshot(model), before)


def test_dense_may_be_asked_of_a_matrix_that_is_never_quantized():
    rotation = qr.rotate(hf_model(), {"lm_head": "dense", "*": "fp16"})
    assert {weight.backend.name for weight in frozen_weights(rotation).values()} == {"fp16"}


@pytest.mark.parametrize("given", [{"*": "int8"}, "plan.json"])
def test_what_takes_one_backend_refuses_a_map(given):
    def layer(backend):
        return qr.RotaryLinear.from_linear(torch.nn.Linear(4, 4), backend)

    for function in (qr.get_backend, check_backend, layer):
        with pytest.raises(qr.InputError, match=r"map.*load_rotary"):
            function(given)


def test_exact_names_match_as_under_fnmatch_but_never_go_through_it(monkeypatch):
    names = [f"layers.{number}.{kind}.weight" for number in range(3000) for kind in ("a", "b[0]")]
    globs = [*map(glob.escape, names[:4000]), "*.2999.a.*", *map(glob.escape, names[4000:-2]), "*"]
    expected = {n: next(g for g in globs if fnmatch.fnmatchcase(n, g)) for n in names[:3]}
    expected.update({names[-3]: globs[-2], names[-2]: "*.2999.a.*", names[-1]: "*"})
    translated, translate = [], fnmatch.translate
    monkeypatch.setattr(fnmatch, "translate", lambda g: translated.append(g) or translate(g))
    decided = GlobList(globs).assign(ModelNames({n: [n] for n in names}, {}), "The map", ())
    assert expected.items() <= decided.items() and translated == ["*.2999.a.*", "*"]
