"""A map as users write it: a file, JSON on the command line, a dict or a TOML table."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qrotary_bench as qr
from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import RunSpec, is_map, with_distinct_labels
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.options import build_settings
from qrotary_bench.training.inputs import with_overrides

PLAN = {"*.down_proj": "bnb-nf4:double_quant=true", "*": "int8"}
TEXT = json.dumps(PLAN)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def specs(given):
    return build_settings(CompareSettings, {"backends": given}).backends


def built(given, engine="auto"):
    (spec,) = specs(given)
    return build_backend_map(spec.backend, engine)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["block_size", " adapter-rank", "adapter_lr ", "table"]),
            st.sampled_from(["4", "1e-3", " TRUE", "a b", "nan"]),
        ),
        max_size=4,
    ),
    st.sampled_from(["int8", "int8 ", '{"*":"int8:a=1"}', 'my%2C.json={"*":"int8"}']),
)
def test_a_spec_keeps_its_text_and_divides_its_options(pairs, head):
    text = (head + "".join(f":{key}={value}" for key, value in pairs)).strip()
    spec, keys = RunSpec.parse(text), {key.strip().replace("-", "_") for key, _ in pairs}
    assert str(spec) == text and {spec} == {RunSpec.parse(text)}
    assert set(spec.overrides) == keys & {"adapter_rank", "adapter_lr"}
    assert set(spec.backend.options) == keys - set(spec.overrides)


@pytest.mark.parametrize(
    "name", ["plan.json", "My Plan.JSON", r"C:\plans\a.json", "lr=1,b {2}.json", "été 5%41.json"]
)
def test_a_file_is_read_once_and_keeps_its_name_and_its_overrides(name):
    Path(name).write_text(TEXT, "utf-16")
    (spec,), (from_path,) = specs(f"{name}:adapter_rank=4"), specs(Path(name))
    Path(name).unlink()
    assert specs([spec, from_path]) == (spec, from_path) and spec.backend == from_path.given
    assert json.loads(spec.backend.content) == PLAN and spec.label == f"{name}:adapter_rank=4"
    assert RunSpec.parse(str(spec)) == spec
    assert with_overrides(spec, CompareSettings()).adapter_rank == 4


def test_json_a_dict_and_a_toml_table_give_the_same_spec():
    table = "".join(f'"{glob}" = "{member}"\n' for glob, member in PLAN.items())
    Path("both.toml").write_text(f"[backends]\n{table}[backend]\n{table}")
    (spec,) = specs(PLAN)
    texts = [str(each) for each in specs(f"fp16,{TEXT}:adapter_rank=2, {TEXT}")]
    assert texts == ["fp16", f"{spec}:adapter_rank=2", str(spec)]
    assert specs(["fp16", PLAN]) == (RunSpec.parse("fp16"), spec)
    assert build_settings(CompareSettings, {"config": "both.toml"}, ["backend"]).backends == (spec,)
    assert build_settings(TrainSettings, {"config": "both.toml"}, ["backends"]).backend == spec


def test_a_plug_ins_option_that_names_a_json_file_is_no_map():
    assert not any(map(is_map, ["int8", "mine:table=codes.json", "mine:a=1:b=C:/x.json"]))


def test_different_maps_never_share_a_label():
    one, other, alone = specs([PLAN, {"*.up_proj": "bnb-nf4", "*": "int8"}, {"*": "dense"}])
    labels = [s.label for s in with_distinct_labels([one, other, alone, *specs("dense")], {})]
    assert labels == ["bnb-nf4+int8", "bnb-nf4+int8#2", "dense (map)", "dense"]
    assert [s.label for s in with_distinct_labels([other, one], {labels[0]: str(one)})] == labels[
        1::-1
    ]


def test_an_engine_goes_to_the_members_that_name_none():
    text = '{"a": "int8:engine=fused", "*": "int8"}'
    for backends in (built(text, "emulated"), built(f"{text}:engine=emulated")):
        assert [backends.for_matrix(name).engine for name in "ab"] == ["fused", "emulated"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file"),
        ("\n", "empty"),
        ("{\n'*': 'int8'}", "line 2 column 1"),
        ("[" * 10**5, "JSON.*recursion"),
        ('{"*": "int8"}\n{"*": "fp16"}', "line 2:"),
        ("{}", "empty"),
        ('["int8"]', r"\['int8'\]"),
        ('{"*": "int8", "*": "fp16"}', r"'\*' twice"),
        ('{"": "int8"}', "key ''"),
        ('{"*": 8}', r"'\*' 8\b"),
        ('{"a": {"b": "int8"}}', "map.*'a'"),
        ('{"*": "plan.json"}', r"'\*'.*map.*'plan.json'"),
        ('{"*": "int9"}', r"'\*'.*'int9'.*'int8'"),
        ('{"*": "all"}', "backend 'all'"),
        ('{"*": "int8:fast"}', "'fast'.*int8:option=value"),
        ('{"*": "int8:adapter-rank=2"}', r"'\*'.*adapter_rank.*flag"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(content, message):
    if content is not None:
        Path("plan.json").write_text(content)
    with pytest.raises(qr.InputError, match=message) as raised:
        built("plan.json")
    assert "plan.json" in str(raised.value)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{*:int8}", "shell"),
        (f"{TEXT} fp16", "'fp16'.*comma"),
        (f"{TEXT}:block_size=64", "block_size.*inside"),
        ({"*": object()}, r"'\*' <object"),
    ],
)
def test_a_bad_argument_says_how_to_write_it(given, message):
    with pytest.raises(qr.InputError, match=message):
        built(given)
