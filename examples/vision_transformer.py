"""A pretrained vision transformer learns to tell discs, squares and diamonds apart.

qrotary-bench compare --task examples/vision_transformer.py:task --steps 24 --lr 3e-5
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification

import qrotary_bench as qr

NAME = "facebook/dinov2-small"
SIZE = 56  # Pixels: four patches of 14 each way.


def shapes(count, generator):
    """Draw noisy images of one shape each, of any colour, size and place, with their labels."""
    labels = torch.randint(3, (count,), generator=generator)
    x, y, size = torch.rand(3, count, 1, 1, generator=generator)
    grid = torch.linspace(0, 1, SIZE)
    across, down = (grid - 0.35 - 0.3 * x).abs(), (grid[:, None] - 0.35 - 0.3 * y).abs()
    distances = torch.stack([across.hypot(down), across.maximum(down), across + down])
    inside = distances[labels, range(count)] < 0.2 + 0.15 * size
    colours = 1 + 2 * torch.rand(count, 3, 1, 1, generator=generator)
    noise = 0.1 * torch.randn(count, 3, SIZE, SIZE, generator=generator)
    return inside[:, None] * colours - 1 + noise, labels


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images).logits, labels)


def accuracy(model, batch):
    images, labels = batch
    return (model(images).logits.argmax(-1) == labels).float().mean()


def task(seed):
    train, heldout = (torch.Generator().manual_seed(number) for number in (seed + 1, 0))
    return qr.Task(
        model=AutoModelForImageClassification.from_pretrained(NAME, num_labels=3),
        train=(shapes(8, train) for _ in range(1000)),
        heldout=[shapes(8, heldout) for _ in range(8)],
        loss=loss,
        metrics={"accuracy": accuracy},
    )


if __name__ == "__main__":
    print(qr.compare(task=task, backends=["int8"], steps=24, lr=3e-5))
