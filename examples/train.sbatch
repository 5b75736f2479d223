#!/bin/bash
# Trains on several machines, and continues after pre-emption or the time limit.
# The arguments are those of `train`. The model, the data and --out must be on a shared disk:
#
#     sbatch --partition gpu examples/train.sbatch --model MODEL --data rows.jsonl --out tuned
#
# Options of sbatch on its command line override the ones below.
#SBATCH --job-name=qrotary-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Warn this script ten minutes before the limit. That must cover one step and one checkpoint.
#SBATCH --signal=B:USR1@600

# torchrun passes SIGTERM on to its ranks, which finish their step and save. USR1 would kill it.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# When Slurm ends the job, it signals the ranks itself. This script must outlast their saving.
trap 'ending=1' TERM
# Or torchrun kills its ranks 30 seconds after the signal. That of torch 2.11 does so anyway.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Without the `--`, torchrun takes train's --master for a short form of its own options.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    --rdzv-endpoint "${RENDEZVOUS_HOST:-$host}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m -- qrotary_bench train --shard --resume "$@" &
step=$!
# A signal interrupts `wait`, so wait again until the step has really ended.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
wait "$step"; status=$?

# Slurm requeues a job that it ends for another's sake, but not one that stopped when it was warned.
read -r state preempted < <(squeue --noheader --jobs "$SLURM_JOB_ID" --Format State,PreemptTime)
if [[ $status != 0 && -z $ending && $state == RUNNING && ( $warned || $preempted == [0-9]* ) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
