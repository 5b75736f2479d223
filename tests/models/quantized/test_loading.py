"""Quantized checkpoints in `load_rotary`, with stock transformers as the oracle."""

import copy
import json
import shutil

import pytest
import torch
from quantized_checkpoints import as_float_model, write_checkpoint
from safetensors.torch import load_file, save_file
from serving import IDS, loaded_weights, stock, stored_tensors
from support import changed, error, snapshot, train
from transformers import AutoModelForCausalLM

import qrotary_bench as qr
from qrotary_bench.rotary.linear import exported_values, rotary_weights

pytestmark = [
    pytest.mark.filterwarnings("error:.*(calibration|second time|quantized before)"),
    pytest.mark.filterwarnings("ignore:The checkpoint"),
]
# Each layout, with the backend that keeps its codes.
LAYOUTS = {
    "nf4": "bnb-nf4",
    "nf4-double": "bnb-nf4",
    "nf4-in-bf16": "bnb-nf4",
    "nf4-partly": "bf16+bnb-nf4",
    "fp4": "bnb-fp4",
    "llm-int8": "bnb-int8",
    "FP8": "fp8-rowwise",
    "FP8_DYNAMIC": "fp8-rowwise",
    "FP8_BLOCK": "te-fp8",
    "W8A8": "int8",
    "W8A16": "gptq-int8",
    "W8A16-rows": "gptq-int8",
    "W4A16": "gptq-int4",
    "W4A16-rows": "gptq-int4",
    "W4A16_ASYM": "bf16",
    "FP8_DYNAMIC+W4A16": "fp8-rowwise+gptq-int4",
    "MXFP8": "mxfp8",
    "MXFP8A16": "mxfp8",
    "MXFP4": "mxfp4",
    "MXFP4A16": "mxfp4",
    "NVFP4": "nvfp4",
    "NVFP4A16": "nvfp4",
    "block-fp8": "te-fp8",
    "gpt-oss": "bf16+mxfp4",
}
MIXTURE = {"num_local_experts": 3, "intermediate_size": 128}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")

    def folder(layout, kind="llama", **sizes):
        if not (path := root / f"{kind}-{layout}-{sizes.get('hidden_size')}").exists():
            write_checkpoint(path, layout, kind, **sizes)
        return path

    return folder


def backend_name(model):
    return "+".join(sorted({weight.backend.name for weight in rotary_weights(model)}))


def frozen_values(model):
    return {w.name: w.dequantize() for w in rotary_weights(model) if w.frozen}


def tuned(folder, backend=None, steps=2, lr=1e-4, **options):
    model, rotation = qr.load_rotary(folder, backend, device="cpu", **{"interval": 1, **options})
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=lr, weight_decay=0)
    rotation.attach(optimizer)
    train(model, optimizer, steps)
    return model, rotation, optimizer


def kept_share(before, exact, rounded):
    """Return the share of the update, from `before` to `exact`, that is in the rounded weights."""
    names = [name for name in rounded if "proj" in name and exact[name].dim() > 1]
    update, kept = (
        torch.cat([(each[n].float() - before[n].float()).flatten() for n in names])
        for each in (exact, rounded)
    )
    return (kept @ update / (update @ update)).item()


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_it_has_the_weights_and_the_logits_of_stock_transformers(checkpoint, layout):
    folder = checkpoint(layout)
    model = qr.load_rotary(folder, device="cpu", adapter_rank=2, active_blocks=0)[0].eval()
    assert backend_name(model) == LAYOUTS[layout]
    theirs, masters = loaded_weights(folder), model.state_dict()
    for name, values in frozen_values(model).items():
        assert error(values, masters[name]) < (0.003 if "ASYM" in layout else 2e-7), name
        # transformers rounds the values to bf16, and sometimes the scales before that.
        torch.testing.assert_close(masters[name], theirs[name].float(), rtol=2**-7, atol=1e-7)
    logits, weight_only = model(IDS).logits, as_float_model(folder, theirs)(IDS).logits
    stock_logits = stock(folder)(IDS).logits
    if any(weight.backend.quantizer for weight in rotary_weights(model)):
        # Two roundings of the inputs to 8 bits lie about this far apart.
        limit = 0.03 if "8A8" in layout or "int8" in layout else 0.12
        has_7_bits = "7 bits" in (qr.get_backend("int8").caveat(torch.device("cpu")) or "")
        assert error(logits, stock_logits) < limit * (2 if has_7_bits and layout == "W8A8" else 1)
        logits = qr.load_rotary(folder, "dense", device="cpu")[0].eval()(IDS).logits
    elif layout not in ("MXFP4", "NVFP4"):  # Whose inputs transformers rounds to 4 bits.
        assert error(logits, stock_logits) < (
            0.05 if layout == "gpt-oss" else 0.015
        )  # It is in bf16.
    assert error(logits, weight_only) < 0.008


@pytest.mark.parametrize("options", [{}, {"adapter_rank": 4, "active_blocks": 0}], ids=str)
@pytest.mark.parametrize(
    "layout", sorted(LAYOUTS.keys() - {"nf4-in-bf16", "MXFP4", "NVFP4", "W4A16_ASYM"})
)
def test_it_trains_and_is_served_in_its_own_format_with_the_update(
    checkpoint, layout, options, tmp_path
):
    folder = checkpoint(layout)
    start = snapshot(qr.load_rotary(folder, "dense", device="cpu")[0])
    model, _, optimizer = tuned(folder, steps=0, lr=2e-4 if options else 1e-4, **options)
    first = [train(model, optimizer, 1)[0] for _ in range(5)]
    assert first[-1] < first[0]
    exact = {name: exported_values(model, name) for name in start}
    qr.save_rotary(model, tmp_path, quantized=True)
    served = qr.load_rotary(tmp_path, "dense", device="cpu")[0].state_dict()
    assert kept_share(start, exact, served) == pytest.approx(1, abs=0.15)
    assert (
        max(
            error(served[n], values)
            for n, values in loaded_weights(tmp_path).items()
            if n in served
        )
        < 0.004
    )
    if not options:  # A frozen block computes with what will be served.
        frozen = {
            n: v for n, v in frozen_values(model).items() if layout != "gpt-oss" or v.dim() == 3
        }
        assert kept_share(start, exact, frozen) == pytest.approx(
            1, abs=0.3 if "partly" in layout else 0.15
        )
        assert max(error(served[n], v) for n, v in frozen.items()) < (
            0.004 if "partly" in layout else 1e-6
        )


@pytest.mark.parametrize(
    "layout", ["nf4-double", "llm-int8", "W8A8", "W4A16", "MXFP8", "NVFP4A16", "gpt-oss"]
)
def test_untrained_it_is_written_again_byte_for_byte(checkpoint, layout, tmp_path):
    model, rotation = qr.load_rotary(checkpoint(layout), device="cpu")
    rotation.advance()
    qr.save_rotary(model, tmp_path, quantized=True)
    before, after = stored_tensors(checkpoint(layout)), stored_tensors(tmp_path)
    assert before.keys() == after.keys()
    for key in (key for key in before if "quant_state" not in key and "global" not in key):
        assert torch.equal(before[key].float(), after[key].float()), key
        assert before[key].itemsize > 1 or torch.equal(
            before[key].view(torch.uint8), after[key].view(torch.uint8)
        )


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("W4A16", "gptq-int4"),
        ("NVFP4A16", "nvfp4"),
        ("FP8", "fp8-rowwise"),
        ("block-fp8", "te-fp8"),
    ],
)
def test_experts_that_are_stored_apart_keep_their_codes(checkpoint, layout, backend, tmp_path):
    folder = checkpoint(layout, "mixtral", **MIXTURE)
    model = qr.load_rotary(folder, device="cpu", adapter_rank=2, active_blocks=0)[0]
    frozen, masters = frozen_values(model), model.state_dict()
    assert (
        backend_name(model) == backend
        and frozen["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    )
    assert all(error(values, masters[name]) < 2e-7 for name, values in frozen.items())
    if layout in ("W4A16", "block-fp8"):  # transformers reads other experts wrongly, or not at all.
        theirs = loaded_weights(folder)
        assert all(error(values, theirs[name]) < 0.004 for name, values in frozen.items())
    qr.save_rotary(model, tmp_path, quantized=True)
    again = frozen_values(
        qr.load_rotary(tmp_path, device="cpu", adapter_rank=2, active_blocks=0)[0]
    )
    assert all(error(values, again[name]) < 2e-7 for name, values in frozen.items())


@pytest.mark.parametrize(("kind", "sizes"), [("gpt2", {}), ("llama", {"hidden_size": 96})])
@torch.no_grad()
def test_conv1d_and_blocks_that_cross_rows_are_read_rightly(checkpoint, kind, sizes, tmp_path):
    folder = checkpoint("nf4", kind, **sizes)
    write_checkpoint(tmp_path, "unquantized", kind, **sizes)
    original, backend = AutoModelForCausalLM.from_pretrained(tmp_path), qr.get_backend("bnb-nf4")
    model = qr.load_rotary(folder, device="cpu", adapter_rank=2, active_blocks=0)[0]
    for weight in rotary_weights(model):
        (matrix,) = weight.layout.split(original.get_parameter(weight.name))
        expected = backend.unpack(backend.pack(matrix), matrix.shape, torch.float32)
        for values in (weight.exact(), weight.dequantize()):
            assert error(weight.layout.split(values)[0], expected) < 0.005


@pytest.mark.parametrize(("layout", "backend"), [("nf4-double", "bnb-nf4"), ("W8A16-rows", "int8")])
def test_another_backend_that_holds_the_codes_keeps_them(checkpoint, layout, backend):
    model = qr.load_rotary(checkpoint(layout), backend, device="cpu")[0]
    assert all(error(v, model.state_dict()[n]) < 2e-7 for n, v in frozen_values(model).items())


def test_another_format_warns_rounds_to_nearest_and_then_keeps_the_update(checkpoint):
    with pytest.warns(UserWarning, match="14 matrices.*second time.*bnb-nf4"):
        model, rotation, optimizer = tuned(checkpoint("nf4"), "bnb-nf4:double_quant=true", steps=0)
    rotation.advance()
    start, backend = snapshot(model), qr.get_backend("bnb-nf4:double_quant=true")
    for name, values in frozen_values(model).items():
        assert torch.equal(
            values, backend.unpack(backend.pack(start[name]), values.shape, values.dtype)
        )
    train(model, optimizer, 4)
    assert kept_share(start, model.state_dict(), frozen_values(model)) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("master", ["disk", "none"])
@pytest.mark.parametrize("layout", ["W4A16", "NVFP4A16"])
def test_a_resumed_rotation_equals_an_unbroken_one(checkpoint, layout, master):
    options = {"adapter_rank": 2, "master": master}
    whole, rotation, optimizer = tuned(checkpoint(layout), steps=3, **options)
    resumed, its_rotation, its_optimizer = tuned(checkpoint(layout), steps=0, **options)
    resumed.load_state_dict(snapshot(whole))
    its_rotation.load_state_dict(rotation.state_dict())
    its_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(resumed, its_optimizer, 3, 3) == train(whole, optimizer, 3, 3)
    assert not changed(snapshot(whole), resumed)
    assert master != "none" or rotation.update_survival == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("layout", ["nf4", "MXFP4A16", "W4A16"])
def test_the_exact_export_is_a_plain_model_that_can_be_quantized_again(
    checkpoint, layout, tmp_path
):
    start = snapshot(qr.load_rotary(checkpoint(layout), "dense", device="cpu")[0])
    model = tuned(checkpoint(layout), lr=3e-4)[0]
    qr.save_rotary(model, tmp_path / "a")
    model.save_pretrained(tmp_path / "b")
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        assert not changed(snapshot(model), stock(folder))
    with pytest.warns(UserWarning) as warned:
        backend = rotary_weights(model)[0].backend
        again = qr.load_rotary(
            tmp_path / "a", backend, device="cpu", adapter_rank=1, active_blocks=0
        )
    assert any("quantized before" in str(warning.message) for warning in warned)
    assert kept_share(start, model.state_dict(), frozen_values(again[0])) == pytest.approx(
        1, abs=0.2
    )


def test_an_adapter_beside_the_checkpoint_is_not_rounded_away(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("W4A16"), tmp_path / "base")
    model = tuned(folder, adapter_rank=4, active_blocks=0, steps=4, lr=3e-4)[0]
    start, exact = (
        snapshot(model),
        {w.name: exported_values(model, w.name) for w in rotary_weights(model)},
    )
    qr.save_rotary(model, tmp_path / "adapter", adapter=True)
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    merged = qr.load_rotary(folder, device="cpu", adapter_rank=1, active_blocks=0)[0]
    assert kept_share(start, exact, frozen_values(merged)) == pytest.approx(1, abs=0.15)


def test_training_and_saving_outlive_the_checkpoint(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("nf4"), tmp_path / "base")
    model, _, optimizer = tuned(folder, master="host", steps=0)
    start = snapshot(model)
    shutil.rmtree(folder)
    train(model, optimizer, 4)
    qr.save_rotary(model, tmp_path / "out", quantized=True)
    served = qr.load_rotary(tmp_path / "out", "dense", device="cpu")[0].state_dict()
    assert kept_share(start, model.state_dict(), served) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("layout", "tensor"),
    [
        ("nf4", "weight.absmax"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4"),
        ("FP8_DYNAMIC", "weight_scale"),
        ("W4A16", "weight_packed"),
        ("NVFP4A16", "weight_global_scale"),
        ("block-fp8", "weight_scale_inv"),
    ],
)
def test_a_missing_tensor_is_named_and_never_taken_for_one(checkpoint, layout, tensor, tmp_path):
    folder = shutil.copytree(checkpoint(layout), tmp_path / "base")
    tensors = {
        key: values.clone() for key, values in load_file(folder / "model.safetensors").items()
    }
    del tensors[f"model.layers.1.mlp.up_proj.{tensor}"]
    save_file(tensors, folder / "model.safetensors")
    for backend in (None, "dense"):
        with pytest.raises(qr.InputError, match=r"layers\.1\.mlp\.up_proj"):
            qr.load_rotary(folder, backend, device="cpu")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(edit(config.pop("quantization_config")) | config)
    )


def test_fp8_with_a_scale_per_tensor_is_not_taken_for_blocks(checkpoint):
    model = qr.load_rotary(checkpoint("tensor-fp8"), device="cpu", adapter_rank=1, active_blocks=0)[
        0
    ]
    stored = stored_tensors(checkpoint("tensor-fp8"))
    assert backend_name(model) == "fp8-rowwise"
    for name, values in frozen_values(model).items():
        assert torch.equal(values, stored[name].float() * stored[f"{name}_scale"])


def test_stacked_fp8_experts_are_dequantized(checkpoint, tmp_path):
    folder = checkpoint("block-fp8", "mixtral", **MIXTURE)
    tensors, experts = stored_tensors(folder), "model.layers.0.block_sparse_moe.experts"
    for end in ("", "_scale_inv"):
        apart = [tensors.pop(f"{experts}.{index}.w2.weight{end}") for index in range(3)]
        tensors[f"model.layers.0.mlp.experts.down_proj{end}"] = torch.stack(apart)
    save_file(
        {key: values.clone() for key, values in tensors.items()}, tmp_path / "model.safetensors"
    )
    shutil.copy(folder / "config.json", tmp_path)
    stacked, apart = (qr.load_rotary(each, device="cpu")[0] for each in (tmp_path, folder))
    assert not changed(snapshot(apart), stacked)


def test_older_configs_of_compressed_tensors_load_and_scales_must_fit(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("W4A16"), tmp_path / "base")
    expected = snapshot(qr.load_rotary(folder, device="cpu")[0])
    edit_config(
        folder, lambda old: {"compression_config": {**old, "quantization_status": "frozen"}}
    )
    qr.save_rotary(qr.load_rotary(folder, device="cpu")[0], tmp_path / "out")
    assert not changed(expected, stock(tmp_path / "out"))
    file = folder / "config.json"
    file.write_text(file.read_text().replace('"group_size": 128', '"group_size": 64'))
    with pytest.raises(qr.InputError, match="weight_scale"):
        qr.load_rotary(folder, device="cpu")


def test_a_matrix_that_leaves_its_grid_takes_no_sibling_with_it(checkpoint, tmp_path):
    options = {"adapter_rank": 8, "active_blocks": 0, "adapter_targets": "q_proj"}
    model = tuned(checkpoint("NVFP4A16"), lr=1.5e-2, steps=6, **options)[0]
    qr.save_rotary(model, tmp_path, quantized=True)
    before, after = stored_tensors(checkpoint("NVFP4A16")), stored_tensors(tmp_path)
    q, k = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")
    assert not torch.equal(before[f"{q}_scale"].float(), after[f"{q}_scale"].float())
    assert torch.equal(before[f"{k}_packed"], after[f"{k}_packed"])
    assert after[f"{q}_global_scale"] == after[f"{k}_global_scale"]
    assert error(loaded_weights(tmp_path)[q], exported_values(model, q)) < 0.11
