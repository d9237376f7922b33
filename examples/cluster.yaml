# One GPU, one node and two nodes of a Slurm cluster. docs/containers-and-clusters.md explains the study.
results: results/cluster
# Put in your site's names: `sinfo --format "%P %G"` lists its partitions and their GPUs.
cluster: {partition: gpu, gpu_model: a100, runtime: 30m}
devices:
  - {name: a100, kind: cuda}
  - {name: a100x4, kind: cuda, count: 4}
  - {name: a100x8, kind: cuda, count: 4, nodes: 2} # count is for each node
modes: [tuned]
experiments:
  - {model: resnet9, dataset: sample, epochs: 10, batch_size: 1024}
