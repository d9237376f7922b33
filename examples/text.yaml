# Needs: pip install transformers. Banking77 (Casanueva and others, PolyAI; CC BY 4.0) is banking_data/ in
# github.com/PolyAI-LDN/task-specific-datasets.
results: results/text
container: {packages: [transformers]}
# A CPU gets a speed and a projection. GPUs train to the end.
cpu_time_limit: 30s
experiments:
  - task: examples/text.py
    args: {folder: data/banking77, checkpoint: distilbert/distilbert-base-uncased}
    epochs: 4
    batch_size: 32
    optimizer: {name: adamw, lr: 5e-5}
    schedule: {name: cosine, warmup: 100}
    target: accuracy >= 90%
