#!/bin/bash
#SBATCH --job-name=train-lm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00

# Submit it from the repository's root: sbatch examples/train_lm.sbatch [--steps N]
#
# One task is one rank. lockstep.init() finds its rank, and rank 0's address and port, in what srun
# sets. A script written for stock PyTorch needs LOCKSTEP=1 as well, and its usual variables.
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
srun --kill-on-bad-exit python examples/train_lm.py "$@"
