import json

import torch
from hypothesis import given
from hypothesis import strategies as st

from qrotary_bench.rotary.sharding.codes import flatten, unflatten

DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.bool]
KINDS = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 5), max_size=3))


@given(st.lists(KINDS, min_size=1))
def test_flat_bytes_keep_any_tensors_apart_aligned_and_laid_out_as_they_were(kinds):
    tensors = [(9 * torch.rand(shape)).to(dtype).transpose(0, -1) for dtype, shape in kinds]
    flat, layout = flatten([tensors])
    (views,) = unflatten(flat.clone(), json.loads(json.dumps(layout)))
    for view, tensor in zip(views, tensors, strict=True):
        assert torch.equal(view.float(), tensor.float()) and view.dtype == tensor.dtype
        assert view.is_contiguous() == tensor.is_contiguous()
        assert view.storage_offset() * view.element_size() % 16 == 0
