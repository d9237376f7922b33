"""Fine-tuning a text classifier from Hugging Face, on train.csv and test.csv with the columns text and category."""

from functools import cache
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

UNIT = "texts"
tokenizer = cache(AutoTokenizer.from_pretrained)


def data(folder):
    splits = [pd.read_csv(Path(folder, f"{name}.csv"), keep_default_na=False) for name in ("train", "test")]
    labels = {name: number for number, name in enumerate(sorted(set(pd.concat(splits).category)))}
    return [[{"text": row.text, "label": labels[row.category]} for row in split.itertuples()] for split in splits]


def model(train, checkpoint):
    classes = 1 + max(item["label"] for item in train)
    return AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=classes)


def collate(items, checkpoint):
    texts = [item["text"] for item in items]
    inputs = tokenizer(checkpoint)(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    return {"inputs": inputs, "labels": torch.tensor([item["label"] for item in items])}


def predict(model, batch):
    return model(**batch["inputs"]).logits


def loss(model, batch):
    return torch.nn.functional.cross_entropy(predict(model, batch), batch["labels"])


def metrics(model, batch):
    return {"accuracy": (predict(model, batch).argmax(1) == batch["labels"]).float().mean()}
