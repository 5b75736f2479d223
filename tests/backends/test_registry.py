import pytest
import torch
from support import rotating, train

import qrotary_bench as qr
from qrotary_bench.backends.registry import survey_backends
from qrotary_bench.machine import devices
from qrotary_bench.testing import check_backend


class Halves:
    def pack(self, weight):
        return (weight.half().clone(),)

    def unpack(self, packed, shape, dtype):
        return packed[0].to(dtype)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bnb-blokwise", "'bnb-blokwise'.*'bnb-blockwise'"),
        ("bnb-blockwise:blocksize=64", "'blocksize'.*'block_size'"),
        ("bnb-blockwise:block_size=100", "block_size.*100"),
        ("bnb-blockwise:64", "'64'.*option=value"),
        ("bnb-nf4:double_quant=maybe", "double_quant.*'maybe'"),
        ("te-fp8:scaling=blok", "'blok'.*'block'"),
        ("fp16:engine=fast", "engine.*'fast'"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(qr.InputError, match=message):
        qr.get_backend(spec)


def test_options_in_the_name_equal_arguments():
    assert qr.get_backend("gptq-int4:group_size=32") == qr.get_backend("gptq-int4", group_size=32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
@pytest.mark.parametrize("name", ["msamp-fp8", "te-fp8"])
def test_a_named_engine_never_falls_back(name):
    with pytest.raises(qr.UnavailableError, match=r"vendor.*NVIDIA.*auto"):
        qr.get_backend(name, engine="vendor")
    assert qr.get_backend(name).engine_on(torch.device("cpu")) == "fused"


def test_a_library_that_raises_on_import_is_a_reason(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_text("raise RuntimeError('no binaries')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "RuntimeError: no binaries" in devices.import_unavailable_reason("half_installed")


def test_any_object_with_pack_and_unpack_trains():
    check_backend(Halves())
    runs = []
    for backend in (Halves(), qr.get_backend("fp16", "emulated")):
        torch.manual_seed(0)
        model, _, optimizer = rotating(backend=backend)
        runs.append(train(model, optimizer, 5))
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ({"pack": lambda self, w: (w,)}, r"\bview\b"),
        ({"pack": lambda self, w: w.half()}, "tuple"),
        ({"pack": lambda self, w: (w.mul_(1.01).half(),)}, "change"),
        ({"pack": lambda self, w: (w.sign().half(),)}, "nearly"),
        ({"pack": lambda self, w: (w + torch.rand_like(w) / 1e4,)}, "same result"),
        ({"pack": lambda self, w: (w / w.abs().max() * w.abs().max(),)}, "matrix of zeros"),
        ({"unpack": lambda self, p, shape, dtype: p[0].float()}, "dtype.*bfloat16"),
        ({"linear": lambda self, x, p, shape, bias: x @ p[0].float().t()}, "output"),
        ({"input_grad": lambda self, g, p, shape: -g @ p[0].float()}, "input gradient"),
    ],
)
def test_the_conformance_suite_catches(fault, rule):
    with pytest.raises(AssertionError, match=rule):
        check_backend(type("Faulty", (Halves,), fault)())


def test_plugins_are_listed_and_a_broken_one_is_unavailable(plugins):
    rows = {row["backend"]: row for row in survey_backends()}
    assert (rows["example-int8"]["status"], rows["example-int8"]["engine"]) == ("ok", "emulated")
    assert rows["broken"]["status"] == "unavailable"
    assert "cannot find its kernels" in rows["broken"]["detail"]
    check_backend("example-int8:levels=31")
    with pytest.raises(qr.InputError, match=r"example-int8.*127"):
        qr.get_backend("example-int8:levels=500")
