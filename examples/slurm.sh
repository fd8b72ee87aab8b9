#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#
# From the repository's root: sbatch examples/slurm.sh
# It starts the service too, so it needs the full install, and not only nccl-tuner-job.
# Only rank 0 talks to the service, so it runs on the first node for as long as the job does.
# SQLite is not safe on a network file system: it works on a local copy of the database, which is saved at the end.
set -euo pipefail
kept=${TUNER_DB:-$PWD/nccl-tuner.db}
port=${TUNER_PORT:-8000}
scratch=$(mktemp -d)
[[ ! -f $kept ]] || cp "$kept" "$scratch/db"

nccl-tuner serve --db "$scratch/db" --port "$port" &
service=$!
save() {
    kill "$service" || true
    wait "$service" || true
    nccl-tuner backup "$kept.$SLURM_JOB_ID" --db "$scratch/db"
    mv "$kept.$SLURM_JOB_ID" "$kept"
    rm -r "$scratch"
}
trap save EXIT

export TUNER_URL=http://127.0.0.1:$port
export FIRST_NODE=${SLURMD_NODENAME:?run this with sbatch}
srun bash -c 'exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "$SLURM_GPUS_PER_NODE" --master-addr "$FIRST_NODE" --master-port "${MASTER_PORT:-29500}" \
    examples/ddp.py "$@"' torchrun "$@"
