"""Arrange a stock model's tensors as a single file has them: Q, K and V fused, and SwiGLU's gate before its value."""

import re

import torch


def grouped(names, renames):
    """The stock names by the file's name for them, which `renames` gives as patterns and their replacements."""
    groups = {}
    for name in names:
        key = name
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        groups.setdefault(key, []).append(name)
    return {
        key: [members[0].replace(".to_q.", f".to_{part}.") for part in "qkv"] if len(members) == 3 else members
        for key, members in groups.items()
    }


def row_order(names, count, head_dim=None):
    """Where each of a file's `count` rows lies in the stock tensors `names`, put one below the other.

    Q, K and V go head by head if `head_dim` is given.
    """
    if len(names) == 3 and head_dim:
        width = count // 3
        starts = [part * width + head for head in range(0, width, head_dim) for part in range(3)]
        return torch.tensor([start + row for start in starts for row in range(head_dim)])
    if ".ff.net.0.proj." in names[0]:
        return torch.arange(count).roll(count // 2)
    return torch.arange(count)


def as_stock(rows, names, head_dim=None):
    """Deal a file's rows out to the stock tensors `names`."""
    ordered = rows[row_order(names, len(rows), head_dim).argsort()]
    return dict(zip(names, ordered.chunk(len(names)), strict=True))


def lay_out(state, renames, store, head_dim=None):
    """A file's tensors, and the stock weights that they stand for. `store(key, tensor)` gives each one's `Stored`."""
    tensors, weights = {}, {}
    for key, names in grouped(state, renames).items():
        rows = torch.cat([state[name] for name in names])
        stored = store(key, rows[row_order(names, len(rows), head_dim)])
        tensors[key] = stored.weight
        tensors |= {key.removesuffix("weight") + ending: tensor for ending, tensor in stored.beside.items()}
        weights |= as_stock(stored.value, names, head_dim)
    return tensors, weights
