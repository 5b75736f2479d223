"""What is gathered when, and what a rank holds meanwhile. The checks run inside the ranks."""

import copy
import functools
import gc
import weakref
from pathlib import Path

import pytest
import torch
from shard_meters import Collectives
from sharded_loops import (
    init_group,
    load_run,
    on_ranks,
    rank_and_world_size,
    rank_batch,
    take_steps,
)
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import qrotary_bench as qr
from qrotary_bench.rotary.rotation import driver_of

RELEASED = Path(__file__).with_name("format-1-bbff008")
BASE = Path(__file__).parents[2] / "finetune/format-1/base"


def whole(tensors):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}


def gradients(model):
    return whole({name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def one_block_is_whole_at_a_time(checkpointing, around):
    model, rotation, _ = load_run(order="descending", checkpointing=checkpointing)
    rotation.advance(), rotation.advance()
    weights, storages, seen = driver_of(rotation).rotary.weights.values(), {}, []

    def in_memory():
        return [number for number, storage in storages.items() if storage.nbytes()]

    def look(number, mlp, _):
        weight = mlp.up_proj._weights["weight"]
        values = weight.packed[0][0] if weight.frozen else mlp.up_proj.weight
        storages[number] = values.untyped_storage()
        seen.append(in_memory())

    qr.next_token_loss(model, rank_batch(0))
    for number, block in enumerate(model.model.layers):
        block.mlp.register_forward_pre_hook(lambda *args, n=number: look(n, *args))
    with around():
        loss = qr.next_token_loss(model, rank_batch(0))
    assert seen == [[0], [1], [2], [3]] and not in_memory()
    with Collectives() as collectives:
        loss.backward()
    assert seen[4:] == [[3], [2], [1]] * checkpointing and not in_memory()
    active = sum(weight.shape.numel() for weight in weights if not weight.frozen)
    travels = active * (2 if around is torch.cpu.amp.autocast else 4)
    frozen = sum(w.codes.flat.numel() for w in weights if ".3." in w.name)
    assert collectives.sizes("_allgather_base_") == [frozen, frozen, travels]  # Not block 0.
    assert sorted(collectives.sizes("_reduce_scatter_base_")) == [
        4 * 2 * 32,
        4 * active,
    ]  # And its norms.


def a_rank_holds_half_and_lets_go_of_it_at_the_rotation():
    gc.disable()
    model, rotation, optimizer = load_run(active_blocks=2, interval=2)
    take_steps(model, rotation, optimizer, range(1))
    (loss := qr.next_token_loss(model, rank_batch(1))).backward()
    held = []
    for parameter, weight in driver_of(rotation).rotary.weights.items():
        assert weight.master.nbytes in (0, 2 * weight.shape.numel()) and not weight.packed
        state = [parameter, parameter.grad, *optimizer.state.get(parameter, {}).values()]
        for tensor in [weight.codes.flat] if weight.frozen else state:
            assert 2 * tensor.to_local().numel() == tensor.numel()
        if not weight.frozen:
            held.append(weakref.ref(parameter._local_tensor.untyped_storage()))
    del state, tensor
    optimizer.step()
    assert loss.grad_fn and len(held) == 14 and not any(storage() for storage in held)
    gc.enable()


def any_norm_and_any_order_of_calls_give_what_one_process_gives():
    ids, found = rank_batch(0, everyone=True), []
    for shard in (True, False):
        model, rotation, optimizer = load_run("dense", shard=shard, adapter_rank=2, interval=9)
        mlp, own = model.get_submodule(rotation.active[0]).mlp, rank_batch(0) if shard else ids
        mlp.forward = lambda x, f=mlp.forward: checkpoint(f, x, use_reentrant=True)
        with torch.inference_mode():
            model(own)
        loss = qr.next_token_loss(model, own) + model(own[:, :5], labels=own[:, :5]).loss
        with torch.no_grad():
            model(own)
        model.zero_grad()
        loss.backward()
        sum(p.square().sum() for p in rotation.parameters() if p.requires_grad).backward()
        with torch.no_grad():
            model(own)
        clip = torch.nn.utils.clip_grad_norm_
        norms = whole({n: clip(model.parameters(), 0.5, float(n)) for n in ("1", "2", "inf")})
        grads = gradients(model)
        optimizer.step()
        found.append((norms, grads, model(ids).logits, whole(model.state_dict())))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


def what_no_rank_reaches_has_no_gradient():
    """Rank 0's batch reaches `up_proj`'s adapter, and none reaches `o_proj`."""
    model, rotation, _ = load_run(active_blocks=4, adapter_rank=2, shard=True)
    plain, other, _ = load_run(active_blocks=4, adapter_rank=2, shard=False)
    for each in (model, plain):
        for block in each.model.layers[::3]:
            block.self_attn.o_proj.forward = lambda x: x
            if rank_and_world_size()[0]:
                block.mlp.forward = lambda x: x
        qr.next_token_loss(each, rank_batch(0)).backward()
    qr.reduce_gradients(other)
    assert model.model.layers[0].self_attn.o_proj.weight.grad is None and rotation.active
    torch.testing.assert_close(gradients(model), gradients(plain), atol=0, rtol=0)


def optimizers_that_take_no_dtensor_step_as_in_one_process():
    import bitsandbytes
    import transformers

    for make in (
        functools.partial(bitsandbytes.optim.AdamW8bit, eps=1e-3),
        torch.optim.Adafactor,
        functools.partial(transformers.Adafactor, relative_step=False),
        torch.optim.Rprop,
    ):
        ends = []
        for shard in (True, False):
            model, rotation, _ = load_run("fp16", shard=shard, adapter_rank=1)  # A rank has no row.
            rotation.attach(optimizer := make(rotation.parameters(), lr=1e-3))
            take_steps(model, rotation, optimizer, range(2))
            ends.append(whole(model.state_dict()))
        torch.testing.assert_close(*ends, atol=1e-6, rtol=0)


class ThroughNumpy:
    def pack(self, weight):
        return (weight.half(),)

    def unpack(self, packed, shape, dtype):
        return torch.tensor(packed[0].numpy(), dtype=dtype)


def edits_in_place_reach_the_next_forward():
    found = []
    for shard in (True, False):
        model, rotation, _ = load_run(ThroughNumpy(), shard=shard, master="host")
        block = model.model.layers[1 if "0" in rotation.active[0] else 0]
        model(rank_batch(0))
        state = model.state_dict()
        for name in (name for name in state if "up_proj" in name):
            state[name].mul_(3)
        model.load_state_dict(state)
        model(rank_batch(0))
        block.input_layernorm.weight.data.mul_(5)
        found.append(model(rank_batch(0)).logits)
    assert torch.equal(*found)


def the_states_of_bbff008_go_on_as_they_did():
    """That release gave each matrix to one rank. Never make these files again."""
    rank = rank_and_world_size()[0]
    stored = torch.load(RELEASED / f"rank-{rank}.pt")

    def batch(step):
        return torch.randint(3, 64, (2, 2, 12), generator=torch.Generator().manual_seed(step))[rank]

    options = {"master": "none", "interval": 2, "adapter_rank": 2, "calibration": [batch(0)]}
    model, rotation = qr.load_rotary(BASE, "gptq-int8", shard=True, device="cpu", **options)
    rotation.attach(optimizer := torch.optim.AdamW(rotation.parameters(), lr=1e-2))
    for each, state in zip((model.eval(), rotation, optimizer), stored["states"], strict=True):
        each.load_state_dict(state)
    for step, expected in enumerate(stored["losses"], 3):
        (loss := qr.next_token_loss(model, batch(step))).backward()
        optimizer.step(), optimizer.zero_grad()
        assert loss.item() == pytest.approx(expected, rel=1e-5)


def an_overflow_on_one_rank_skips_the_step_on_all():
    model, rotation, optimizer = load_run(interval=1)
    scaler, before = torch.amp.GradScaler("cpu"), rotation.active
    layer = model.get_submodule(before[0]).self_attn.q_proj

    def overflow(module, args):
        first = torch.zeros(1, dtype=torch.long)  # The other rank has that row.
        hooks.append(module.weight.register_hook(lambda grad: grad.index_fill(0, first, torch.inf)))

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
    torch.testing.assert_close(
        *(whole(run[0].state_dict()) for run in (first, second)), atol=0, rtol=0
    )
    torch.distributed.barrier()
    others = torch.load(f"states{1 - rank_and_world_size()[0]}.pt")
    with pytest.raises(qr.InputError, match=rf"rank {1 - rank_and_world_size()[0]}\b.*\b2\b"):
        second[1].load_state_dict(others[1])
    with pytest.raises(qr.InputError, match="another rank"):
        second[0].load_state_dict(others[0])
    second[2].load_state_dict(others[2])
    with pytest.raises(qr.InputError, match="another rank"):
        second[2].step()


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
        ends.append(whole(model.state_dict()))
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def a_copy_follows_what_it_loads():
    model, *rest = load_run(embeddings="rotate", order="ascending")
    clone = copy.deepcopy(model)
    take_steps(model, *rest, range(1))
    clone.load_state_dict(model.state_dict())
    assert torch.equal(clone(rank_batch(0)).logits, model(rank_batch(0)).logits)


def test_what_is_gathered_and_what_each_rank_holds():
    calls = [(init_group,), (one_block_is_whole_at_a_time, True, torch.enable_grad)]
    for around in (torch.enable_grad, torch.cpu.amp.autocast, torch.autograd.graph.save_on_cpu):
        calls.append((one_block_is_whole_at_a_time, False, around))
    on_ranks(
        2,
        *calls,
        (a_rank_holds_half_and_lets_go_of_it_at_the_rotation,),
        (any_norm_and_any_order_of_calls_give_what_one_process_gives,),
        (what_no_rank_reaches_has_no_gradient,),
        (optimizers_that_take_no_dtensor_step_as_in_one_process,),
        (edits_in_place_reach_the_next_forward,),
        (the_states_of_bbff008_go_on_as_they_did,),
    )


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
