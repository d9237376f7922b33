# The study of `make gpu-check`. It reads nothing outside the checkout.
# Each sweep's last size fits the whole card and overflows the small one.
results: results/gpu-check
devices:
  - {name: cuda, kind: cuda, price_per_hour: 3.0}
  - {name: cuda-small, kind: cuda, price_per_hour: 1.0, memory_limit: 2G}
repeats: 1
timing_budget: 10s
experiments:
  - name: classifier
    model: resnet9
    dataset: sample
    modes: [baseline, tuned]
    epochs: 2
    batch_size: 64
    optimizer: {name: sgd, lr: 0.01}
    sweep: [64, 2048]
    inference: {batch_sizes: [1, 16]}
  - name: task
    task: examples/gpt.py
    args: {path: docs/report.md}
    modes: [baseline, mixed]
    steps: 100
    evaluate_every: 50
    batch_size: 12
    grad_clip: 1.0
    sweep: [12, 4096]
    inference: {batch_sizes: [1, 16]}
