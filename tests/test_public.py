"""What programs and scripts may rely on. A release may add to it, and never take away."""

import inspect
from pathlib import Path

import pytest

import qrotary_bench as qr
from qrotary_bench import testing
from qrotary_bench.cli.main import cli

ROTATION = (
    "active_blocks active_params interval order churn master embeddings active_precision skip "
    "adapter_rank adapter_lr adapter_alpha adapter_dropout adapter_targets"
)
# The arguments in order; those after * by keyword only.
SIGNATURES = {
    "attach_trainer": "trainer rotation",
    "checkpoint_blocks": "model * offload_activations master_dir",
    "compare": "",
    "compile_blocks": "model * blocks",
    "estimate": "model",
    "get_backend": "name engine",
    "load_report": "directory * tolerance",
    "load_rotary": "name_or_path backend * device dtype trust_remote_code calibration revision "
    "shard shard_size",
    "mix_backends": "model",
    "next_token_loss": "model input_ids labels",
    "pick_backend": "model memory",
    "reduce_gradients": "rotation tokens",
    "rotate": f"model backend * {ROTATION} seed master_dir blocks train calibration",
    "save_rotary": "model folder * dtype quantized calibration adapter",
    "check_backend": "backend * device tolerance",
}
MEMBERS = {
    "Choice": "backend active_blocks checkpointing embeddings options need_bytes budget_bytes "
    "command python notes candidates host_bytes disk_bytes baselines sent_bytes_per_step "
    "offload_activations",
    "InputError": "",
    "Report": "save summary steps layers verdict caveats directory",
    "RotaryLinear": "from_linear freeze activate frozen",
    "Rotation": "active passes dense_tensors update_survival parameters attach advance state_dict "
    "load_state_dict unwrap",
    "Task": "model train heldout loss metrics",
    "UnavailableError": "",
}
MODEL = "config model revision trust_remote_code seq_len"
DATA = "data encoding text_column prompt_column answer_column messages_column loss_on"
DATA += " no_chat_template"
STEP = f"{MODEL} {ROTATION} engine batch_size grad_accum optimizer checkpointing device"
STEP += " compute_dtype offload_activations"
RUN = f"{STEP} {DATA} steps time_budget lr seeds seed eval_data eval_sequences master_dir"
RUN += " timeout out compile no_compile dry_run json quiet exact_match general_data"
FLAGS = {
    "backends": "json",
    "compare": f"{RUN} backends no_reference baselines timing_runs devices python "
    "tolerance no_turns forgetting task slurm",
    "data": f"{MODEL} {DATA} json",
    "estimate": f"{STEP} backends baselines gpu host_memory disk ranks json",
    "export": f"{DATA} config revision trust_remote_code seq_len out backend skip export_dtype "
    "eval_data eval_sequences device json quiet",
    "mix": f"{MODEL} {DATA} backends bytes_per_weight out sequences seed eval_data eval_sequences "
    "batch_size embeddings skip engine device compute_dtype master_dir serve json quiet",
    "pick": f"{STEP} backends baselines gpu host_memory disk ranks memory prefer report serve json",
    "report": "out against tolerance",
    "train": f"{RUN} backend epochs warmup_steps schedule clip weight_decay eval_every save_every "
    "keep resume export_dtype accept_changed_data samples shard shard_size report_to",
}


def test_every_public_name_is_listed_here():
    assert {*qr.__all__, *testing.__all__} == {*SIGNATURES, *MEMBERS}
    assert set(cli.commands) == set(FLAGS)


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    found = inspect.signature(getattr(testing if name in testing.__all__ else qr, name)).parameters
    in_order, _, by_keyword = SIGNATURES[name].partition("*")
    assert list(found)[: len(in_order.split())] == in_order.split()
    assert set(by_keyword.split()) <= set(found)


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    cls = getattr(qr, name)
    made = qr.load_report(Path(__file__).parent / "reports/format-1") if cls is qr.Report else cls
    assert set(MEMBERS[name].split()) <= {*dir(made), *inspect.get_annotations(cls)}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    found = {flag for option in cli.commands[command].params for flag in option.opts}
    assert {f"--{name.replace('_', '-')}" for name in FLAGS[command].split()} <= found
