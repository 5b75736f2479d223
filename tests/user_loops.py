"""Training scripts as a user writes them, for one process or for a rank of several."""

import os

import torch
import torch.distributed as dist
from support import Net, hf_model, tokens

import qrotary_bench as qr


def own_loop(out, seed=0, extra_advance=False, plan=False, backend="bnb-blockwise"):
    """Train on unequal batches, in float64 with SGD so that any difference is the reduction's."""
    rank = int(os.environ.get("RANK", -1))
    if rank >= 0:
        dist.init_process_group("gloo")
    if plan and rank == 0:
        # It must not wait for the others.
        qr.estimate("tiny", backends=["dense"], seq_len=8, device="cuda:7")
    torch.manual_seed(seed)
    model = Net().double()
    rotation = qr.rotate(model, backend, interval=2)
    optimizer = torch.optim.SGD(rotation.parameters(), lr=0.5, momentum=0.9)
    rotation.attach(optimizer)
    for step in range(8):
        ids = tokens(step)[{-1: slice(4), 0: slice(1), 1: slice(1, 4)}[rank]]
        logits, targets = model(ids).flatten(0, 1), ids.roll(1, 1).flatten()
        torch.nn.functional.cross_entropy(logits, targets).backward()
        qr.reduce_gradients(rotation, tokens=ids.numel())
        torch.nn.utils.clip_grad_norm_(rotation.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        if extra_advance:
            rotation.advance()
    torch.save(model.state_dict(), out)


def make_trainer(out, backend="bnb-blockwise", model=None, options=(), trl=False, **arguments):
    """Return (trainer, rotation), not yet attached."""
    import transformers

    torch.manual_seed(0)
    model = model or hf_model(attention_dropout=0.1)
    rotation = qr.rotate(model, backend, **{"interval": 3, **dict(options)})
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(shape=(16, 12)).tolist()]
    arguments = {
        "max_steps": 12,
        "save_steps": 4,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "disable_tqdm": True,
        **arguments,
    }
    if not trl:
        settings = transformers.TrainingArguments(out, **arguments)
        return transformers.Trainer(model, settings, train_dataset=rows), rotation
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from qrotary_bench.models.choice import byte_tokenizer

    data = Dataset.from_list([{"text": f"{n} and {n} make {2 * n}"} for n in range(16)])
    settings, tokenizer = SFTConfig(out, **arguments), byte_tokenizer()
    return SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer), rotation


def under_trainer(out, batch_size, resume=None):
    torch.manual_seed(0)
    arguments = {"optim": "sgd", "learning_rate": 0.5, "gradient_accumulation_steps": 2}
    arguments.update(per_device_train_batch_size=batch_size, train_sampling_strategy="sequential")
    trainer, rotation = make_trainer(out, "dense", hf_model(), **arguments)
    qr.attach_trainer(trainer, rotation)
    trainer.train(resume)
