"""Backends with each of the faults that `compare` must survive or report."""

import os
import signal
import time

import torch
from qrotary_example import RowInt8


class Killed(RowInt8):
    def pack(self, weight):
        print("about to die", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


class Hangs(RowInt8):
    def pack(self, weight):
        with open(os.environ["HANG_MARKER"], "w") as file:  # noqa: PTH123
            file.write(str(os.getpid()))
        time.sleep(300)


class Greedy(RowInt8):
    def pack(self, weight):
        return (torch.empty(2**60, dtype=torch.uint8),)


class Leaks(RowInt8):
    def pack(self, weight):
        raise RuntimeError(f"refused <b>[red]{os.environ['HF_TOKEN']}")


class Backwards(RowInt8):
    def input_grad(self, grad, packed, shape):
        return 0.5 * grad @ self.unpack(packed, shape, grad.dtype)
