# data/segmentation holds images/ and masks/, with the same names in both.
results: results/unet
experiments:
  - task: examples/unet.py
    args: {folder: data/segmentation, size: 64}
    epochs: 5
    batch_size: 16
    optimizer: {name: adam, lr: 3e-3}
    schedule: one-cycle
    target: dice >= 0.9
