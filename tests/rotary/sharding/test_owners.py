import collections

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qrotary_bench.rotary.plan import make_plan
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.sharding.bundle import Bundle, Entry, TensorSpec
from qrotary_bench.rotary.sharding.owners import share_out

DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.bool]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=8), st.integers(2, 9), st.integers(2, 9))
def test_no_rank_owns_more_than_an_even_share_and_one_matrix(widths, blocks, count):
    model = nn.Module()
    model.layers = nn.ModuleList(
        nn.ParameterDict({f"m{i}": nn.Linear(4, width) for i, width in enumerate(widths)})
        for _ in range(blocks)
    )
    plan, loads = make_plan(model, RotationSettings(blocks="layers.?")), collections.Counter()
    for parameter, rank in share_out(plan, count).owners.items():
        loads[rank] += parameter.numel()
    assert loads.total() == 4 * sum(widths) * blocks and max(loads) < count
    assert max(loads.values()) <= loads.total() / count + 4 * max(widths)


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 5), max_size=3))))
def test_a_flat_buffer_keeps_any_tensors_apart_aligned_and_laid_out_as_they_were(kinds):
    tensors = [(9 * torch.rand(shape)).to(dtype) for dtype, shape in kinds]
    tensors = [tensor.transpose(0, -1) for tensor in tensors]
    bundle = Bundle([Entry(None, 0, True, [list(map(TensorSpec.of, tensors))])])
    ((views,),) = bundle.views(torch.empty(bundle.nbytes, dtype=torch.uint8))
    for view, tensor in zip(views, tensors, strict=True):
        view.copy_(tensor)
    for view, tensor in zip(views, tensors, strict=True):
        assert torch.equal(view.float(), tensor.float()) and view.dtype == tensor.dtype
        assert view.is_contiguous() == tensor.is_contiguous()
        assert view.storage_offset() * view.element_size() % 16 == 0
