import pytest
from hypothesis import given
from hypothesis import strategies as st

import qrotary_bench as qr
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.options import build_settings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.units import format_size


@given(st.integers(1, 99_999), st.sampled_from([("k", 1), ("M", 10**3), ("b", 10**6)]))
def test_a_count_with_a_suffix_is_parsed_exactly(thousandths, suffix):
    for number in (thousandths, 4100):
        typed = f"{number // 1000}.{number % 1000:03d}{suffix[0]}"
        assert (
            build_settings(StepSettings, {"active_params": typed}).active_params
            == number * suffix[1]
        )


@pytest.mark.parametrize("name", ["batch_size", "grad_accum"])
def test_a_step_of_a_million_sequences_is_refused_at_once(name):
    with pytest.raises(qr.InputError, match=f"--{name.replace('_', '-')}.*65,536.*'1m'"):
        build_settings(StepSettings, {name: "1m"})


def test_a_small_size_is_not_shown_as_zero():
    assert [format_size(n) for n in (0, 1, 40_000, 2**19)] == [
        "0.0 MiB",
        "1 KiB",
        "40 KiB",
        "0.5 MiB",
    ]


@pytest.mark.parametrize(
    ("lines", "given", "expected"),
    [
        ("epochs = 2", {"steps": 4}, {"epochs": None, "steps": 4}),
        ("steps = 4\ntime-budget = 9", {"epochs": 2}, {"steps": None, "time_budget": None}),
        ("steps = 4\ntime-budget = 9", {"steps": 5}, {"steps": 5, "time_budget": None}),
        ("active-blocks = 2", {"active_params": "1m"}, {"active_blocks": None}),
        ("active-params = 9", {"active_blocks": 0}, {"active_params": None}),
        ("prompt-column = 'p'\nanswer-column = 'a'", {"text_column": "t"}, {"answer_column": None}),
        (
            "prompt-column = 'p'\nanswer-column = 'a'",
            {"prompt_column": "q"},
            {"answer_column": "a"},
        ),
        ("adapter-lr = 1\nactive-blocks = 0", {"adapter_rank": "0"}, {"active_blocks": None}),
        ("adapter-lr = 1\nactive-blocks = 0", {"lr": 2}, {"adapter_lr": None}),
        ("adapter-lr = 1\nactive-blocks = 1", {"lr": 2}, {"adapter_lr": 1}),
        ("embeddings = 'packed'", {"active_blocks": 0}, {"embeddings": "packed"}),
        ("model = 'a/b'\nrevision = 'v1'", {"model": "tiny"}, {"revision": None}),
        ("seed = 3", {}, {"seeds": (3,)}),
        ("seed = 3", {"seeds": 4}, {"seeds": (4,)}),
        ("devices = 'cuda:0,cuda:1'", {"device": "cpu"}, {"devices": ()}),
        ("model = 'tiny'\ndata = 'rows'", {"task": "a:b"}, {"data": None}),
    ],
)
def test_an_argument_overrides_conflicting_keys_in_the_file(tmp_path, lines, given, expected):
    (config := tmp_path / "run.toml").write_text(lines)
    cls = CompareSettings if {"task", "device"} & set(given) else TrainSettings
    settings = build_settings(cls, {"config": config, **given}, ["seed"])
    assert {name: getattr(settings, name) for name in expected} == expected
