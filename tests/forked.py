"""Workers, ranks and processes to kill, forked from a server that imported everything once."""

import gc
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.reduction import DupFd
from pathlib import Path

import torch

import qrotary_bench as qr
from qrotary_bench.bench import worker
from qrotary_bench.cli.main import main
from qrotary_bench.finetune.checkpoints import Checkpoints
from qrotary_bench.planning import target

HEAVY = [
    "qrotary_bench.finetune.command",
    "qrotary_bench.bench.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "qrotary_bench.rotary.sharding.model",
    "torch._dynamo",
    "bitsandbytes",
    "numba",
    "pandas",
]


def started(*calls, log="log", environment=()):
    """Start a process that makes each `(function, *arguments)` call. Its errors go to `log`."""
    return _forked(_run, calls, Path.cwd(), log, dict(environment))


class ForkedWorker:
    """A stand-in for the launcher's `Popen`, whose process runs the real `worker.main`."""

    def __init__(self, folder, environment, log):
        (theirs_in, ours_in), (ours_out, theirs_out) = os.pipe(), os.pipe()
        streams = [_Descriptor(number) for number in (theirs_in, theirs_out, log.fileno())]
        self._process = _forked(_work, streams, folder, environment)
        os.close(theirs_in), os.close(theirs_out)
        self.stdin, self.stdout = os.fdopen(ours_in, "wb"), os.fdopen(ours_out, "rb")
        self.pid, self.returncode = self._process.pid, None
        self.stdout.readline()  # It has a process group of its own from here on.

    def wait(self, timeout=None):
        self._process.join(timeout)
        self.returncode = self._process.exitcode
        if self.returncode is None:
            raise subprocess.TimeoutExpired("worker", timeout)


class _Descriptor:
    """A file descriptor that is pickled as a copy of itself, for the process being started."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _detached, (DupFd(self.number),)


def _detached(copy):
    return copy.detach()


def outcome(process, log="log"):
    process.join(180)
    process.kill()
    return process.exitcode, Path(log).read_text()


def ranks(*calls_by_rank, machines=1):
    """Run a rank for each list of calls, as torchrun would on loopback. Return their outcomes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    local = len(calls_by_rank) // machines
    shared.update(WORLD_SIZE=str(len(calls_by_rank)), LOCAL_WORLD_SIZE=str(local))
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    processes = [
        started(
            *calls,
            log=f"log{i}",
            environment={**shared, "RANK": str(i), "LOCAL_RANK": str(i % local)},
        )
        for i, calls in enumerate(calls_by_rank)
    ]
    return [outcome(process, f"log{i}") for i, process in enumerate(processes)]


def command_line(*words):
    sys.argv = ["qrotary-bench", *map(str, words)]
    main()


def signal_at(target, calls, number):
    before_call(target, calls, lambda: os.kill(os.getpid(), number))


def out_of_memory_at(target, calls):
    def fail():
        raise MemoryError

    before_call(target, calls, fail)


def killed_after_a_step(target, calls):
    before_call("torch:Tensor.backward", 2, lambda: signal_at(target, calls, signal.SIGKILL))


def hang_at(target, calls, seconds):
    before_call(target, calls, lambda: time.sleep(seconds))


def before_call(target, calls, act, patch=setattr):
    """Call `act` just before call number `calls` of `target`, a `module:Owner.function`."""
    path, _, name = target.rpartition(".")
    owner, seen = pkgutil.resolve_name(path), []
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        seen.append(None)
        if len(seen) == calls:
            act()
        return original(*args, **kwargs)

    patch(owner, name, counted)


def overflow_at(call):
    """Make the backward with that number start from a gradient beyond fp16's range."""
    original, seen = torch.Tensor.backward, []

    def backward(loss):
        seen.append(None)
        original(loss * 1e9 if len(seen) == call else loss)

    torch.Tensor.backward = backward


def close_the_log():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)


def load_and_be_killed(model, masters):
    kept = qr.load_rotary(model, "fp16", master_dir=masters, device="cpu")
    os.kill(os.getpid(), signal.SIGKILL)
    return kept


def fill_the_disk_after_a_checkpoint():
    original = Checkpoints.save

    def save(*args):
        path = original(*args)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return path

    Checkpoints.save = save


def _forked(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(HEAVY)
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def _work(streams, folder, environment):
    gc.freeze()
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = os.fdopen(0)
    os.write(1, b"\n")
    worker.main()


def _run(calls, folder, log, environment):
    gc.freeze()  # Scanning the server's objects would copy every page of them.
    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    target._measure_runtime_bytes = lambda: 600 * 2**20  # As in `conftest.py`.
    for function, *arguments in calls:
        function(*arguments)
