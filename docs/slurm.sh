#!/bin/bash
# sbatch docs/slurm.sh SOURCE RUN [KEY=VALUE ...], with the environment active. Submit it again to continue.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600

# Seconds to end the step and save. Torch 2.16 reads this; 2.11 ignores it and kills the workers after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=550
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m rcl_core pretrain "$1" --out "$2" "${@:3}"
