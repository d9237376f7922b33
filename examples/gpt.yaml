# Any text will do. Tiny Shakespeare is data/tinyshakespeare/input.txt in github.com/karpathy/char-rnn.
results: results/gpt
experiments:
  - task: examples/gpt.py
    args: {path: data/tinyshakespeare.txt}
    steps: 2000
    batch_size: 12
    grad_clip: 1.0
    schedule: {name: cosine, warmup: 100, eta_min: 1e-4}
    target: loss <= 2.0
