"""Models and losses as people first write them."""

import re

import pytest
import torch
import torch.nn.functional as F
from custom_tasks import QUICK
from support import hf_model
from torch import nn

import qrotary_bench as qr
from qrotary_bench.reports import commands, tables
from qrotary_bench.reports.records import read_records
from qrotary_bench.reports.report import summary_rows
from qrotary_bench.training.tasks.custom.task import count_examples


def classifying(model, batches):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return qr.Task(model=model, train=batches[:6], heldout=batches[6:], loss=loss)


@pytest.mark.parametrize("widths", [(64, 128, 96), (512, 256, 64, 64, 64)])
def test_every_hidden_layer_of_an_mlp_is_a_block(widths, tmp_path, quick_runs):
    def task(seed):
        layers = [nn.Linear(*pair) for pair in zip(widths, (*widths[1:], 2), strict=True)]
        model = nn.Sequential(*(part for layer in layers for part in (nn.Tanh(), layer)))
        return classifying(model, [(x, (x[:, 0] > 0).long()) for x in torch.randn(9, 8, widths[0])])

    report = qr.compare(task=task, backends="int8", baselines="lora", out=tmp_path, **QUICK)
    assert list(report.summary["trained_fraction"][:2]) == [1, 1]
    assert report.summary["status"][2] == "ok"
    quantized = report.layers.query("backend == 'int8'")["weight_error"].notna()
    assert list(quantized) == [True] * (len(widths) - 1) + [False]

    command = commands.repeat_command(
        read_records(tmp_path), 0.05
    )  # No command line can name `task`.
    again = eval(command[:-1] + ", dry_run=True)", {"qr": qr, "task": task})
    assert list(again["backend"]) == ["dense", "int8", "lora"]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
        self.embed, self.stack = nn.Embedding(300, 64), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 2)

    def forward(self, ids):
        return self.head(self.stack(self.embed(ids), src_key_padding_mask=ids == 0).mean(1))


@pytest.mark.filterwarnings("ignore:.*skip=", "ignore:.*nested tensors")
def test_all_runs_evaluate_a_padded_encoder_as_it_trains(tmp_path, quick_runs, request):
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))

    def task(seed):
        ids = torch.randint(1, 300, (8, 4, 6)) * (torch.arange(6) < torch.arange(3, 7)[:, None])
        return classifying(Encoder(), [(each, each[:, 0] % 2) for each in ids])

    report = qr.compare(task=task, backends="fp16", baselines="lora", out=tmp_path, **QUICK)
    torch.manual_seed(0)
    built = task(0)  # With gradients on, torch takes its ordinary path.
    expected = sum(built.loss(built.model.eval(), batch).item() for batch in built.heldout) / 2
    assert list(report.summary["initial_loss"]) == pytest.approx([expected] * 3, rel=1e-4)
    lora = report.summary.iloc[2]
    assert lora["eval_loss"] == pytest.approx(lora["export_loss"], rel=1e-4)
    assert any(re.search(r"\d%.*parameters", caveat) for caveat in report.caveats)


def test_the_verdict_and_the_table_do_not_depend_on_the_unit_of_the_loss(tmp_path, quick_runs):
    def task(seed):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
        batches = list(torch.randn(14, 32, 8))
        loss = lambda model, x: 1e-4 * (model(x) - 1).square().mean()  # noqa: E731
        return qr.Task(model=model, train=batches[:6], heldout=batches[6:], loss=loss)

    report = qr.compare(task=task, backends="fp16", out=tmp_path, **QUICK)
    assert "lower" not in report.verdict.partition(".")[0]
    titles, rows = tables.display_table(report.summary, summary_rows(report))
    shown = float(rows[0][titles.index("Export loss")].text)
    assert shown == pytest.approx(report.summary["export_loss"][0], rel=0.01)


@pytest.mark.parametrize(
    ("shapes", "examples"),
    [
        ([(100, 4), (4,)], 4),
        ([(4, 100), (4,)], 4),
        ([(4, 100), (4, 100)], 4),
        ([(1, 9), (5, 9)], 5),
    ],
)
def test_examples_are_counted_where_sequences_come_first(shapes, examples):
    batch = [torch.zeros(shape) for shape in shapes]
    assert count_examples(batch, batch) == examples


def test_a_language_model_trains_on_our_own_chunked_loss(tmp_path, quick_runs):
    def task(seed):
        batches = list(torch.randint(8, (9, 2, 16)))
        return qr.Task(
            model=hf_model(), train=batches[:6], heldout=batches[6:], loss=qr.next_token_loss
        )

    report = qr.compare(task=task, backends=[], out=tmp_path, **QUICK)
    torch.manual_seed(0)
    built = task(0)
    losses = [built.model(ids, labels=ids).loss.item() for ids in built.heldout]
    assert report.summary["initial_loss"][0] == pytest.approx(sum(losses) / 3, rel=1e-5)
    assert report.summary["export_loss"][0] < report.summary["initial_loss"][0]
