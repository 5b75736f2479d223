"""What becomes of GPTQ's calibration, and of codes without master weights, in a served folder."""

import pytest
import torch
from serving import loaded_weights, rounded, stored_tensors
from support import error, hf_model, snapshot, tokens, train

import qrotary_bench as qr
from qrotary_bench.rotary.linear import exported_values, rotary_weights

BATCHES = [tokens(step, (4, 48)) for step in range(2)]
NAME = "model.layers.1.mlp.up_proj.weight"


def rotating(backend="gptq-int4", **options):
    model = hf_model(hidden_size=64, intermediate_size=128, num_hidden_layers=2).bfloat16().float()
    rotation = qr.rotate(model, backend, calibration=BATCHES, interval=1, **options)
    return model, rotation


def with_adapters(size, **options):
    """Return a calibrated model whose adapters add about `size` of each matrix's norm."""
    model, _ = rotating(**{"adapter_rank": 4, "active_blocks": 0, **options})
    for name, parameter in model.named_parameters():
        if name.endswith("adapter.up"):
            parameter.data.normal_(std=size * 0.07)
    return model


def merged_weights(model):
    return {weight.name: exported_values(model, weight.name) for weight in rotary_weights(model)}


def trained_values(model):
    return {w.name: w.dequantize() for w in rotary_weights(model) if w.frozen}


@pytest.mark.parametrize(("backend", "master"), [("gptq-int4", "auto"), ("mxfp4", "none")])
def test_without_adapters_the_folder_has_the_very_codes_that_trained(backend, master, tmp_path):
    model, rotation = rotating(backend, master=master)
    rotation.attach(optimizer := torch.optim.AdamW(rotation.parameters(), lr=1e-2))
    train(model, optimizer, 3)
    before = snapshot(model)
    qr.save_rotary(model, tmp_path, quantized=True)
    loaded, frozen = loaded_weights(tmp_path), trained_values(model)
    assert len(frozen) == 7
    assert all(torch.equal(loaded[name], values.bfloat16()) for name, values in frozen.items())
    assert all(torch.equal(values, before[name]) for name, values in model.state_dict().items())


def test_a_small_merge_moves_few_codes_and_keeps_the_update(tmp_path):
    model = with_adapters(0.005)
    qr.save_rotary(model, tmp_path, quantized=True, calibration=BATCHES)
    loaded, merged, exact = loaded_weights(tmp_path), merged_weights(model), model.state_dict()
    kept = total = 0
    for name, trained in trained_values(model).items():
        assert error(loaded[name], trained) < 0.5 * error(
            rounded("gptq-int4", merged, name), trained
        )
        update = merged[name] - exact[name]
        kept, total = (
            kept + ((loaded[name] - trained) * update).sum(),
            total + update.square().sum(),
        )
    assert (kept / total).item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("size", "options"), [(0.3, {}), (0.005, {"active_blocks": 1})])
def test_a_large_merge_or_a_rotated_matrix_is_calibrated_again(size, options, tmp_path):
    model = with_adapters(size, **options)
    qr.save_rotary(model, tmp_path, quantized=True, calibration=BATCHES)
    # The oracle: the same calibration, by a rotation of the merged model that holds it all.
    plain = hf_model(hidden_size=64, intermediate_size=128, num_hidden_layers=2)
    state = {k: v for k, v in model.state_dict().items() if ".adapter." not in k}
    plain.load_state_dict({**state, **merged_weights(model)})
    qr.rotate(plain, "gptq-int4", calibration=BATCHES, adapter_rank=1, active_blocks=0)
    loaded = loaded_weights(tmp_path)
    for name, expected in trained_values(plain).items():
        assert torch.equal(loaded[name], expected.bfloat16()), name


def test_a_large_merge_without_data_is_rounded_to_nearest_with_a_warning(tmp_path):
    model = with_adapters(0.3)
    with pytest.warns(UserWarning, match="calibration="):
        qr.save_rotary(model, tmp_path, quantized=True)
    expected = rounded("gptq-int4", merged_weights(model), NAME)
    assert torch.equal(loaded_weights(tmp_path)[NAME], expected.bfloat16())


@pytest.mark.parametrize("backend", ["mxfp4", "nvfp4", "gguf-q4_0"])
def test_without_master_weights_a_merged_adapter_is_kept_on_average(tmp_path, backend):
    model = with_adapters(0.002, backend=backend, master="none", active_blocks=1)
    qr.save_rotary(model, tmp_path, quantized=True)
    served, frozen = loaded_weights(tmp_path), [w for w in rotary_weights(model) if w.frozen]
    update = torch.cat([(exported_values(model, w.name) - w.exact()).flatten() for w in frozen])
    kept = torch.cat([(served[w.name] - w.exact()).flatten() for w in frozen])
    assert kept @ update / (update @ update) == pytest.approx(1, abs=0.15)


def test_arguments_that_would_do_nothing_are_refused(tmp_path):
    model, rotation = rotating()
    with pytest.raises(qr.InputError, match="quantized=True"):
        qr.save_rotary(model, tmp_path / "a", calibration=BATCHES)
    rotation.unwrap()
    with pytest.raises(qr.InputError, match="unwrap"):
        qr.save_rotary(model, tmp_path / "a", quantized=True)
    assert not list(tmp_path.iterdir())


def test_codes_whose_tensor_scales_differ_are_not_served(tmp_path):
    model = hf_model(hidden_size=64, intermediate_size=128, num_hidden_layers=2)
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    rotation = qr.rotate(model, "nvfp4", master="none", interval=1, order="ascending")
    rotation.attach(optimizer := torch.optim.AdamW(rotation.parameters(), lr=3e-2))
    train(model, optimizer, 1)
    with pytest.warns(UserWarning, match="master weights"):
        qr.save_rotary(model, tmp_path, quantized=True)
    key = "model.layers.0.self_attn.{}_proj.weight_global_scale"
    assert len({stored_tensors(tmp_path)[key.format(name)].item() for name in "qkv"}) == 1


def test_calibration_that_no_format_uses_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="no effect"):
        qr.save_rotary(rotating("int8")[0], tmp_path, quantized=True, calibration=BATCHES)
