"""Masters go to the host on a stream of their own, while the GPU packs and trains on."""

import torch
from torch import Tensor

_SIDE: dict[int, "torch.cuda.Stream"] = {}


def download(values: Tensor, pinned: Tensor) -> "torch.cuda.Event":
    """Start the copy, and return the event of its end. Until then `values` must not be written."""
    main = torch.cuda.current_stream(values.device)
    if main.device_index not in _SIDE:
        _SIDE[main.device_index] = torch.cuda.Stream(values.device)
    side = _SIDE[main.device_index]
    side.wait_stream(main)
    with torch.cuda.stream(side):
        pinned.copy_(values, non_blocking=True)
    values.record_stream(side)  # Once freed, its memory is not handed out before the copy ends.
    return side.record_event()


def join_downloads(device: torch.device) -> None:
    """Make the current stream wait for them. The host does not wait."""
    if _SIDE and device.type == "cuda":
        main = torch.cuda.current_stream(device)
        if main.device_index in _SIDE:
            main.wait_stream(_SIDE[main.device_index])
