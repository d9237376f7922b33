# snakemake --profile profiles/slurm --configfile study.yaml [--use-singularity]
# GPUs, cores, memory, run time, partition and account come from the study's `cluster` keys.
executor: slurm
jobs: 50
# Seconds to wait for a finished job's files to show on the shared file system.
latency-wait: 60
# A pre-empted job goes back into the queue, and resumes after its last epoch.
slurm-requeue: true
