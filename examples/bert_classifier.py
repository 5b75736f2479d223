"""A pretrained BERT learns which part of Python's library a sentence documents.

qrotary-bench compare --task examples/bert_classifier.py:task --backends int8 --steps 48
"""

import importlib
import inspect
import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qrotary_bench as qr

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    ["math", "cmath", "statistics", "decimal", "fractions"],
    ["os", "shutil", "pathlib", "tarfile", "zipfile"],
    ["socket", "ftplib", "smtplib", "imaplib", "http.client"],
]


def sentences():
    """Return the first line of each docstring in `TOPICS`, with its module's topic."""
    topics = {}
    for label, modules in enumerate(TOPICS):
        for module in map(importlib.import_module, modules):
            for owner in [module, *filter(inspect.isclass, vars(module).values())]:
                for name, member in vars(owner).items():
                    if inspect.isroutine(member) and member.__doc__ and name[0] != "_":
                        topics.setdefault(member.__doc__.strip().splitlines()[0], label)
    return topics


def loss(model, batch):
    return model(**batch).loss


def accuracy(model, batch):
    return (model(**batch).logits.argmax(-1) == batch["labels"]).float().mean()


def task(seed):
    tokenizer, rows = AutoTokenizer.from_pretrained(NAME), sorted(sentences().items())

    def batches(rows):
        for start in range(0, len(rows), 8):
            texts, labels = zip(*rows[start : start + 8], strict=True)
            inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
            yield {**inputs, "labels": torch.tensor(labels)}

    random.Random(0).shuffle(rows)
    heldout, train = rows[:96], rows[96:]
    random.Random(seed).shuffle(train)
    return qr.Task(
        model=AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(TOPICS)),
        train=batches(train),
        heldout=batches(heldout),
        loss=loss,
        metrics={"accuracy": accuracy},
    )


if __name__ == "__main__":
    print(qr.compare(task=task, backends=["int8"], steps=48))
