"""Processes to kill or to join as ranks, forked from a server that imported everything once."""

import gc
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import sys
from pathlib import Path

import torch

from qrotary_bench.cli.main import main
from qrotary_bench.training.checkpoints import Checkpoints

HEAVY = [
    "qrotary_bench.training.command",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "torch._dynamo",
    "bitsandbytes",
    "numba",
    "pandas",
]


def started(*calls, log="log", environment=()):
    """A process that makes each `(function, *arguments)` call in turn. Its errors go to `log`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(HEAVY)
    process = context.Process(target=_run, args=(calls, Path.cwd(), log, dict(environment)))
    process.start()
    return process


def outcome(process, log="log"):
    process.join(180)
    process.kill()
    return process.exitcode, Path(log).read_text()


def ranks(*calls_by_rank):
    """The outcomes of one process per list of calls, set up as torchrun would on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared.update(WORLD_SIZE=str(len(calls_by_rank)), LOCAL_WORLD_SIZE=str(len(calls_by_rank)))
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    processes = [
        started(*calls, log=f"log{i}", environment={**shared, "RANK": str(i), "LOCAL_RANK": str(i)})
        for i, calls in enumerate(calls_by_rank)
    ]
    return [outcome(process, f"log{i}") for i, process in enumerate(processes)]


def command_line(*words):
    sys.argv = ["qrotary-bench", *map(str, words)]
    main()


def signal_at(target, calls, number):
    """Signal this process just before that call of `module:Owner.function`."""
    path, _, name = target.rpartition(".")
    owner, seen = pkgutil.resolve_name(path), []
    stock = getattr(owner, name)

    def counted(*args, **kwargs):
        seen.append(None)
        if len(seen) == calls:
            os.kill(os.getpid(), number)
        return stock(*args, **kwargs)

    setattr(owner, name, counted)


def fill_the_disk_after_a_checkpoint():
    stock = Checkpoints.save

    def save(*args):
        path = stock(*args)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return path

    Checkpoints.save = save


def _run(calls, folder, log, environment):
    gc.freeze()  # Scanning the server's objects would copy every page of them.
    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    for function, *arguments in calls:
        function(*arguments)
