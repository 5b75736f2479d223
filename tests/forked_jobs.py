"""Jobs of submitit's local executor, forked like the workers to save their imports."""

import os
import signal
import time
from multiprocessing import forkserver
from pathlib import Path

import forked
import psutil
from submitit.core import submission

from qrotary_bench.bench import launcher


class ForkedController:
    """A stand-in for submitit's `start_controller`, whose process runs the real `process_job`.

    The job first makes each `(function, *arguments)` call.
    """

    def __init__(self, folder, *calls):
        forked.started(log=os.devnull).join()  # The server's address is known from here on.
        address = forkserver._forkserver._forkserver_address
        self._process = forked.started(*calls, (_run, folder, address), log=os.devnull)
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(folder, address):
    os.environ.update(SUBMITIT_EXECUTOR="local", SUBMITIT_LOCAL_JOB_ID=str(os.getpid()))
    log = os.open(folder / f"{os.getpid()}_0_log.out", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    # Its workers come from the same server.
    forkserver._forkserver._forkserver_address = address
    forkserver._forkserver.ensure_running = lambda: None
    launcher.start_worker = lambda python, *rest: forked.ForkedWorker(*rest)
    while not Path(folder, f"{os.getpid()}_submitted.pkl").exists():
        time.sleep(0.01)
    try:
        submission.process_job(folder)
    except SystemExit:  # A controller that is cancelled dies of the signal.
        os.kill(os.getpid(), signal.SIGKILL)


def cancelled_at(target, calls):
    """Signal the workers and then their job, as scancel does, just before that call of `target`."""

    def cancel():
        for pid in workers:
            if psutil.pid_exists(pid):
                os.kill(pid, signal.SIGTERM)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    workers, start = [], forked.ForkedWorker.__init__

    def note(worker, *arguments):
        start(worker, *arguments)
        workers.append(worker.pid)

    forked.ForkedWorker.__init__ = note
    forked.before_call(target, calls, cancel)
