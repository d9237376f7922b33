"""The search for a loader's largest batch."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from devicebench.forecast import longest_rows


@pytest.mark.parametrize(("seconds", "is_sure"), [(0, False), (60, True)])
def test_only_a_whole_search_rules_out_a_rare_long_row(monkeypatch, seconds, is_sure):
    monkeypatch.setattr(longest_rows, "SEARCH_SECONDS", seconds)
    texts = ["x" * (number % 4) for number in range(10_000)] + ["x" * 4000]
    batch, found_all = longest_rows.largest_batch(iter(DataLoader(texts)), 1)
    assert (found_all, len(batch[0]) == 4000) == (is_sure, is_sure)


@dataclass
class Row:
    tokens: torch.Tensor
    label: int


@pytest.mark.parametrize(
    "row_of",
    [
        lambda size: Row(torch.zeros(size), 3),
        lambda size: (Image.new("L", (size, 1)), 3),
        lambda size: {"sound": np.zeros(size)},
        lambda size: {"input_ids": [7] * size},
        lambda size: ["word"] * size,
        lambda size: [3, torch.zeros(size)],
        lambda size: torch.nested.as_nested_tensor([torch.zeros(2), torch.zeros(size)], layout=torch.jagged),
    ],
    ids=["dataclass", "image", "array", "tokens", "words", "a label first", "nested"],
)
def test_the_largest_row_is_found_whatever_it_is_made_of(row_of):
    rows = [row_of(size) for size in (1200, 1100, 1300, 1900, 1000, 1400)]
    (found,), _ = longest_rows.largest_batch(iter(DataLoader(rows, collate_fn=list)), 1)
    assert found is rows[3]
