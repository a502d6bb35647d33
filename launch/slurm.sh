#!/usr/bin/env bash
# A run that saves before a pre-emption or the time limit, and goes back into the queue:
#     sbatch --nodes 4 launch/slurm.sh --config_file x.yaml --output /shared/runs
# Activate dstrain's environment first, as sbatch hands it on. Give each GPU one task.
#SBATCH --job-name=dstrain
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The ranks get the signal too, and this shell must outlast their save.
trap : TERM USR1
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" dstrain train --auto_resume "$@"
status=$?

# 143 means stopped and saved. A job that was cancelled is no longer running, and stays cancelled.
if [ "$status" = 143 ] && [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
