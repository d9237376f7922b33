devices: [{name: cpu, threads: 1, price_per_hour: 0.5}]
repeats: 2
probe: false
cache: cache
experiments:
  - model: net.py:small
    dataset: sample
    epochs: 2
    batch_size: 512
    optimizer: {name: sgd, lr: 0.1, momentum: 0.9}
    schedule: one-cycle
    label_smoothing: 0.1
    normalize: {mean: 0.3, std: 0.35}
    augment: {crop: 2, flip: true}
    target_accuracy: 40%
    plan: [resident, fused_optimizer]
