"""A small GPT that learns to continue a text, character by character."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

UNIT = "tokens"


class Windows(torch.utils.data.Dataset):
    """Stretches of the text, each with the same stretch one character on."""

    def __init__(self, tokens, vocabulary, context, stride):
        self.tokens, self.vocabulary, self.context, self.stride = tokens, vocabulary, context, stride

    def __len__(self):
        return (len(self.tokens) - self.context - 1) // self.stride + 1

    def __getitem__(self, index):
        window = self.tokens[index * self.stride :][: self.context + 1]
        return window[:-1], window[1:]


def data(path, context=64):
    text = Path(path).read_text(encoding="utf-8")
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([numbers[character] for character in text]), len(text) * 9 // 10
    return Windows(tokens[:cut], len(numbers), context, 1), Windows(tokens[cut:], len(numbers), context, context)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x):
        parts = self.attention_in(self.attention_norm(x)).chunk(3, dim=2)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary, context, layers, heads, width):
        super().__init__()
        self.characters, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # What is added to the residual stream starts smaller, the deeper the model.
                nn.init.normal_(weight, std=0.02 / (2 * layers) ** 0.5 if "_out" in name else 0.02)

    def forward(self, tokens):
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]
        return F.linear(self.norm(self.blocks(x)), self.characters.weight)


def model(train, layers=4, heads=4, width=128):
    return GPT(train.vocabulary, train.context, layers, heads, width)


def loss(model, batch):
    tokens, following = batch
    return F.cross_entropy(model(tokens).flatten(0, 1), following.flatten())


def count(batch):
    return batch[1].numel()


def predict(model, batch):
    return model(batch[0])[:, -1]


def summarize(means):
    return {"perplexity": torch.tensor(means["loss"]).exp()}


def optimizer(model, lr=1e-3):
    matrices, gains = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.99))
