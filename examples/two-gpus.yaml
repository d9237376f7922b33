# Which of this machine's two GPUs should train this model? docs/choosing.md explains the study.
results: results/two-gpus
devices:
  # `index` counts as nvidia-smi does. The first device is the reference. Put in your own prices.
  - {name: first, kind: cuda, index: 0, price_per_hour: 0.80}
  - {name: second, kind: cuda, index: 1, price_per_hour: 2.50}
modes: [baseline, tuned, mixed]
experiments:
  - model: resnet9
    dataset: sample
    epochs: 10
    batch_size: 256
    optimizer: {name: adamw, lr: 3e-3}
    schedule: one-cycle
    target: accuracy >= 85%
