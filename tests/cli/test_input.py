import http.server
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import hf_config, hf_model
from transformers import AutoModelForCausalLM

from qrotary_bench.cli.main import cli as group
from qrotary_bench.data.corpus import DataAmount
from qrotary_bench.models.configs import tiny_config
from qrotary_bench.reports.records import read_records


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("qrotary-results",)


@pytest.fixture(scope="module")
def bad_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("bad"))
        write_bad_files()
        return Path.cwd()


def write_bad_files():
    Path("short.txt").write_text("Too little.")
    Path("typo.toml").write_text("stepz = 3")
    Path("broken.toml").write_text("steps: 3")
    hf_model().save_pretrained("cut")
    Path("cut/model.safetensors").write_bytes(Path("cut/model.safetensors").read_bytes()[:9999])
    hf_config(num_hidden_layers=0).save_pretrained("blockless")
    hf_config(hidden_size=2**16, intermediate_size=2**16).save_pretrained("wide")
    Path("deep.json").write_text('{"model_type": "qwen2", "num_hidden_layers": 1000000000}')
    Path("nested.json").write_text("[" * 100_000)
    hf_config().save_pretrained("pickled")
    torch.save({"weight": MakesAFolder()}, "pickled/pytorch_model.bin")
    hf_config("t5").save_pretrained("t5")
    Path("remote").mkdir()
    Path("remote/config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}'
    )


@pytest.mark.parametrize(
    ("words", "pattern"),
    [
        ("--backends fp61", "'fp61'.*'fp16'"),
        ("--backends bnb-nf4:block_size=3", r"block_size.* 3\b"),
        ("--baselines lorra", "'lorra'.*'lora'"),
        ("--stepz 3", "--stepz.*--steps"),
        ("--config typo.toml", "typo.toml.*'stepz'.*'steps'"),
        ("--config broken.toml", "broken.toml.*line 1"),
        ("--config missing.toml", "missing.toml.*FileNotFoundError"),
        ("--steps 1.5", "--steps.*'1.5'"),
        ("--lr nan", "--lr.*'nan'"),
        ("--seeds 1,1", "--seeds"),
        ("--order up", "--order 'up'.*shuffled"),
        ("--engine fuse", "'fuse'.*'fused'"),
        ("--model ./missing", "./missing.*--model tiny"),
        ("--model no-such/model", "no-such/model.*--model tiny"),
        ("--model cut", "cut/model.safetensors.*SafetensorError"),
        ("--model blockless/config.json", "LlamaForCausalLM.*blocks="),
        ("--model wide/config.json", "q_proj.*2,147,483,647"),
        ("--model deep.json", "num_hidden_layers.*4,096"),
        ("--model nested.json", "nested.json.*JSON"),
        ("--model pickled", "pytorch_model.bin.*UnpicklingError"),
        ("--model t5", "t5.*causal"),
        ("--model remote", "--trust-remote-code"),
        ("--data missing.jsonl", "file.*missing.jsonl"),
        ("--data short.txt", "short.txt.*--seq-len"),
        ("--prompt-column a", "--prompt-column.*--answer-column"),
        ("--seq-len 9999", "--seq-len 9999.*2048"),
        ("--active-blocks 5", r"active_blocks=5.* 4\b"),
        ("--active-params 1k", "active_params=1,000.*213,248"),
        ("--skip mlp", r"'mlp'.*'\*\.mlp'"),
        ("--device cuda:99", "cuda:99"),
        ("--devices cpu,cuda:99", "cuda:99"),
        ("--devices cpu --device cpu", "--device .*--devices"),
        ("--out short.txt/results", "short.txt/results.*--out"),
        ("--python fp16=/no/python", "--python fp16=/no/python"),
    ],
)
def test_bad_input_exits_2_in_a_line(cli, bad_files, words, pattern, monkeypatch):
    monkeypatch.chdir(bad_files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, out, err = cli("compare", "--model", "tiny", *words.split())
    assert (status, out) == (2, "")
    assert re.search(pattern, err.splitlines()[-1]) and len(err.splitlines()) <= 2
    assert not Path("qrotary-results").exists()


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [(403, "GatedRepo", "gated"), (404, "RepoNotFound", "Hub model"), (400, "", "network")],
)
def test_a_model_that_the_hub_refuses(cli, code, kind, message, monkeypatch, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(code)
            self.send_header("X-Error-Code", kind)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        status, _, err = cli("compare", "--model", "someone/private")
        hub.shutdown()
    assert (status, len(err.splitlines())) == (2, 1) and message in err and "--model tiny" in err


@pytest.mark.usefixtures("forked_workers")
def test_a_revision_is_pinned_and_its_commit_recorded(cli, monkeypatch, tmp_path):
    """The model comes from the Hub's cache, in which `main` has moved on to a broken model."""
    repository, old, new = tmp_path / "cache/models--someone--model", "a" * 40, "b" * 40
    AutoModelForCausalLM.from_config(tiny_config()).save_pretrained(repository / "snapshots" / old)
    (repository / "snapshots" / new).mkdir(), (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(old), (repository / "refs/main").write_text(new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    command = "compare --model someone/model --backends dense --steps 1 --timing-runs 1 --out out"
    assert cli(*command.split())[0] == 2
    assert cli(*command.split(), "--revision", "v1", "--seq-len", 8)[0] == 0
    assert read_records(Path("out"))[0].model.commit == old
    assert f"--revision {old}" in Path("out/report.md").read_text()
    for words, value in ((command, "v2"), ("compare --model tiny", "tiny")):
        status, _, err = cli(*words.split(), "--revision", "v2")
        assert status == 2 and "revision" in err and value in err


def test_a_line_past_the_limit_is_refused(cli):
    Path("a.jsonl").write_text('{"text": "' + "a" * 68_000_000 + '"}')
    status, _, err = cli("data", "--model", "tiny", "--data", "a.jsonl")
    assert status == 2 and "a.jsonl, line 1" in err and "67,108,864" in err


def test_a_large_corpus_is_read_only_as_far_as_the_run_needs(cli, monkeypatch):
    monkeypatch.setattr(
        "qrotary_bench.data.corpus.MIN_READ", DataAmount(tokens=65_000, sequences=10**6)
    )
    with Path("a.txt").open("w") as file:
        file.writelines(f"Line {number} of many.\n" for number in range(100_000))
        file.truncate(10**9)  # Zero bytes, which would be refused.
    words = "train --model tiny --data a.txt --seq-len 16 --steps 4 --backend dense --samples 0"
    status, _, err = cli(*words.split())
    assert status == 0 and re.search(r"\b65,\d{3} tokens", err)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_file_as_windows_saves_it_and_flags_override_it(cli, encoding):
    Path("café.txt").write_text("0123456789")
    config = 'model = "tiny"\r\nData = "café.txt"\r\nseq-len = 4\r\nbackends = ["fp16"]\r\n'
    Path("a.toml").write_bytes(config.encode(encoding))
    assert cli("data", "--config", "a.toml")[1].endswith(": '0123'\n")
    assert cli("data", "--config", "a.toml", "--seq-len", 3)[1].endswith(": '012'\n")


def test_data_as_json(cli):
    Path("a.jsonl").write_text('{"prompt": "ab", "completion": "c"}\n' * 2)
    Path("a.csv").write_text("input,output\nab,c\nab,c\n")
    first, second = (
        json.loads(cli("data", "--model", "tiny", "--data", n, "--json")[1])
        for n in ("a.jsonl", "a.csv")
    )
    assert (first["rows"], first["tokens"], first["digest"]) == (2, 10, second["digest"])


def test_backends_says_what_works_and_why_not(cli, plugins):
    status, out, _ = cli("backends")
    assert status == 0 and "cannot find its kernels" in out
    rows = {row["backend"]: row for row in json.loads(cli("backends", "--json")[1])}
    assert rows["bnb-blockwise"]["options"] == {"block_size": 128}
    assert "vendor" in rows["msamp-fp8"]["unavailable"].keys() | rows["msamp-fp8"]["engines"]


def test_estimate_and_pick(cli):
    model = ["--model", "tiny", "--backends", "dense,fp16", "--device", "cpu"]
    dense, fp16 = json.loads(cli("estimate", *model, "--json")[1])
    assert (
        fp16["peak_device_bytes"] < dense["peak_device_bytes"]
        and fp16["frozen_bytes_per_param"] == 2
    )
    assert "fp16" in cli("estimate", *model)[1]
    status, out, _ = cli("pick", *model, "--memory", "24g")
    assert status == 0 and "qrotary-bench compare --model tiny" in out and "qr.load_rotary(" in out
    status, out, err = cli("pick", *model, "--memory", "10MB", "--json")
    assert status == 1 and "MiB" in err and not any(row["chosen"] for row in json.loads(out))
    assert cli("pick", *model, "--memory", "24")[0] == 2


HELP = """
import contextlib, sys
from qrotary_bench.cli.main import cli, main
for words in ([], *([name] for name in cli.commands)):
    sys.argv = ["qrotary-bench", *words, "--help"]
    with contextlib.suppress(SystemExit):
        main()
print("torch" in sys.modules)
"""


def test_importing_and_help_do_not_import_torch():
    out = subprocess.check_output([sys.executable, "-c", HELP], text=True)
    assert out.count("Usage: qrotary-bench") == 1 + len(group.commands) and "--active-blocks" in out
    assert out.splitlines()[-1] == "False"


def test_a_pipe_in_place_of_the_file_under_stdout(tmp_path):
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-c", f"import os; os.dup2(2, 1){HELP}"]
        ended = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 0 and "Usage: qrotary-bench" in ended.stderr
