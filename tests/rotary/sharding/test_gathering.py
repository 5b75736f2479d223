"""What is gathered when, and what a rank holds meanwhile. The checks run inside the ranks."""

import copy
import weakref

import pytest
import torch
from shard_meters import Collectives
from sharded_loops import load_run, on_ranks, rank_and_world_size, rank_batch, take_steps

import qrotary_bench as qr
from qrotary_bench.rotary.rotation import driver_of
from qrotary_bench.rotary.sharding.model import ShardedModel


def watch_buffers():
    """Return a live list of the gathers, and a function that lists the blocks still in memory."""
    gathered, original = [], ShardedModel.buffer_for

    def buffer_for(rotary, bundle):
        buffer, block = original(rotary, bundle), int(bundle.entries[0].weight.name.split(".")[2])
        gathered.append((block, weakref.ref(buffer.untyped_storage())))
        return buffer

    ShardedModel.buffer_for = buffer_for
    return gathered, lambda: [block for block, storage in gathered if storage() is not None]


def two_blocks_are_in_flight(checkpointing, around):
    (gathered, in_memory), seen = watch_buffers(), []
    model, rotation, _ = load_run(order="descending", checkpointing=checkpointing)
    rotation.advance(), rotation.advance()
    for number, block in enumerate(model.model.layers):
        block.mlp.register_forward_pre_hook(
            lambda *_, n=number: seen.append((n, after_barriers(in_memory)))
        )
    with around():
        loss = qr.next_token_loss(model, rank_batch(0))
    assert seen[-4:] == [(0, [0, 1]), (1, [1, 2]), (2, [2, 3]), (3, [3])] and not after_barriers(
        in_memory
    )
    gathered.clear()
    with Collectives() as collectives:
        loss.backward()
    assert [block for block, _ in gathered] == [3, 2, 1] and not after_barriers(in_memory)
    active = [w for w in driver_of(rotation).rotary.weights.values() if not w.frozen]
    reduced = [nbytes for name, nbytes in collectives.calls if name == "reduce_"]
    assert sorted(reduced) == sorted(4 * weight.shape.numel() for weight in active)


def after_barriers(in_memory):
    """gloo's threads let go of a tensor a moment after it has arrived."""
    for _ in range(3):
        torch.distributed.barrier()
    return in_memory()


def each_matrix_is_on_one_rank():
    model, rotation, optimizer = load_run(active_blocks=2, interval=5)
    take_steps(model, rotation, optimizer, range(1))
    qr.next_token_loss(model, rank_batch(1)).backward()
    rotary, own = driver_of(rotation).rotary, []
    for parameter, weight in rotary.weights.items():
        tensors = [parameter.grad, *optimizer.state.get(parameter, {}).values()]
        tensors = [] if weight.frozen else [parameter, *tensors]
        assert len({tensor.numel() > 1 for tensor in tensors}) <= 1
        own.append(bool(weight.packed or weight.master or (tensors and parameter.numel() > 1)))
        assert own[-1] == (weight.name in model.state_dict())
    assert set(rotary.ranks.all_reduce_sum(*own)) == {1}


def an_overflow_on_one_rank_skips_the_step_on_all():
    model, rotation, optimizer = load_run(interval=1)
    scaler, before = torch.amp.GradScaler("cpu"), rotation.active
    layer = model.get_submodule(before[0]).self_attn.q_proj

    def overflow(module, args):
        module.weight.register_hook(lambda grad: grad * torch.inf)

    hooks = [layer.register_forward_pre_hook(overflow)] if rank_and_world_size()[0] == 1 else []
    for moves in (False, True):
        scaler.scale(qr.next_token_loss(model, rank_batch(0))).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert (rotation.active != before) == moves and scaler.get_scale() == 2**15
        for hook in hooks:
            hook.remove()


def generation_may_end_sooner_on_one_rank():
    sharded, whole = (load_run(shard=shard)[0].eval() for shard in (True, False))
    options = {"max_new_tokens": 2 + 3 * rank_and_world_size()[0], "do_sample": False}
    assert torch.equal(*(model.generate(rank_batch(0), **options) for model in (sharded, whole)))


def each_rank_resumes_from_its_own_states(options):
    first = load_run(**options)
    take_steps(*first, range(3))
    states = [each.state_dict() for each in first]
    torch.save(states, path := f"states{rank_and_world_size()[0]}.pt")
    take_steps(*first, range(3, 7))
    second = load_run(**options)
    for each, state in zip(second, torch.load(path), strict=True):
        each.load_state_dict(state)
    take_steps(*second, range(3, 7))
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)
    torch.distributed.barrier()
    with pytest.raises(qr.InputError, match=rf"rank {1 - rank_and_world_size()[0]}\b.*\b2\b"):
        second[1].load_state_dict(torch.load(f"states{1 - rank_and_world_size()[0]}.pt")[1])


def a_batch_that_fails_can_be_skipped():
    """As after running out of memory, or Ctrl-C in a notebook."""

    def fail(error):
        raise error

    ends = []
    for failing in (True, False):
        model, rotation, optimizer = load_run(active_blocks=2, order="ascending", interval=9)
        layer = model.model.layers[1].mlp
        if failing:
            with layer.register_full_backward_hook(lambda *_: fail(MemoryError())):
                loss = qr.next_token_loss(model, rank_batch(9))
            with pytest.raises(MemoryError):
                loss.backward()
            assert set(rotation.parameters()) <= set(model.parameters())
            model.zero_grad()
            hook = layer.register_forward_hook(lambda *_: fail(KeyboardInterrupt()))
            with hook, pytest.raises(KeyboardInterrupt):
                model(rank_batch(9))
            rotation.parameters()
        take_steps(model, rotation, optimizer, range(2))
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def a_copy_follows_what_it_loads():
    model, *rest = load_run(embeddings="rotate", order="ascending")
    clone = copy.deepcopy(model)
    take_steps(model, *rest, range(1))
    clone.load_state_dict(model.state_dict())
    assert torch.equal(clone(rank_batch(0)).logits, model(rank_batch(0)).logits)


def test_what_is_gathered_and_what_each_rank_owns():
    calls = [(each_matrix_is_on_one_rank,), (two_blocks_are_in_flight, True, torch.enable_grad)]
    for around in (torch.enable_grad, torch.cpu.amp.autocast, torch.autograd.graph.save_on_cpu):
        calls.append((two_blocks_are_in_flight, False, around))
    on_ranks(2, *calls)


def test_the_rest_of_a_users_loop():
    on_ranks(
        2,
        (an_overflow_on_one_rank_skips_the_step_on_all,),
        (a_batch_that_fails_can_be_skipped,),
        (a_copy_follows_what_it_loads,),
        (generation_may_end_sooner_on_one_rank,),
        (each_rank_resumes_from_its_own_states, {"adapter_rank": 2, "embeddings": "rotate"}),
        (each_rank_resumes_from_its_own_states, {"backend": "gptq-int4", "master": "none"}),
    )
