# snakemake --profile profiles/cluster-generic --configfile study.yaml [--use-singularity]
# For PBS Professional, Grid Engine and LSF. Sites name their resources differently: see options.py.
executor: cluster-generic
cluster-generic-submit-cmd: submit.py
cluster-generic-status-cmd: status.py
cluster-generic-cancel-cmd: cancel.py
jobs: 50
max-status-checks-per-second: 1
# Seconds to wait for a finished job's files to show on the shared file system.
latency-wait: 60
