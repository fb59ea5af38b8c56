#!/bin/bash
# sbatch examples/launch/slurm.sh configs/overfit.yaml parallel.shard=64 parallel.sequence=8 cache_dir=/shared/cache
# Submitted again, or requeued after pre-emption, it resumes. All nodes must see output_dir and cache_dir.
#SBATCH --nodes=8
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# torchrun kills its workers 30 s after a SIGTERM, which a long step outlasts. So checkpoint by the clock as well.
srun --kill-on-bad-exit=1 torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-8}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m h3core train --config "$@" checkpointing_minutes=30
