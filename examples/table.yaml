# The diamonds of ggplot2 are diamonds.csv in github.com/mwaskom/seaborn-data.
results: results/table
experiments:
  - task: examples/table.py
    args: {path: data/diamonds.csv.gz, column: price}
    epochs: 100
    batch_size: 256
    optimizer: {name: adamw, lr: 3e-3}
    schedule: cosine
    target: rmse <= 650
