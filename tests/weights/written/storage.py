"""The ways in which a file stores one tensor: as floats, or quantised to int8, fp8 or nvfp4."""

import json
import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_MAX = 448


class Stored(NamedTuple):
    weight: torch.Tensor
    beside: dict[str, torch.Tensor]  # the layer's other tensors, by the last part of their names
    value: torch.Tensor  # what it all stands for, in float32


def as_floats(tensor, dtype=torch.float32):
    return Stored(tensor.to(dtype), {}, tensor.to(dtype).float())


def as_int8(weight, group=None, nested=False):
    """With `group`, rotated as ConvRot does. `nested` puts the rotation's fields under `params`."""
    rotation = torch.block_diag(*[rotation_block(group)] * (weight.shape[1] // group)) if group else None
    rotated = weight @ rotation if group else weight
    scale = rotated.abs().amax(1, keepdim=True) / 127
    codes = (rotated / scale).round()
    fields = {"convrot": True, "convrot_groupsize": group} if group else {}
    description = describe("int8_tensorwise", **({"params": fields} if nested else fields))
    value = (codes * scale) @ rotation if group else codes * scale
    return Stored(codes.to(torch.int8), {"weight_scale": scale, "comfy_quant": description}, value)


def rotation_block(size):
    """An entry changes sign for each base-4 place in which the digits of its row and its column add up to 3."""
    signs, digits = torch.ones(size, size), torch.arange(size)
    while digits.any():
        signs[digits[:, None] % 4 + digits % 4 == 3] *= -1
        digits = digits // 4
    return signs / math.sqrt(size)


def as_fp8(weight, per_row=False):
    """With one scale, or with one for each row and an `input_scale`, which is no part of the weight."""
    scale = (weight.abs().amax(1, keepdim=True) if per_row else weight.abs().max()) / FP8_MAX
    codes = (weight / scale).to(torch.float8_e4m3fn)
    beside = {"weight_scale": scale, "comfy_quant": describe("float8_e4m3fn")}
    return Stored(codes, beside | ({"input_scale": torch.tensor(0.3)} if per_row else {}), codes.float() * scale)


def as_nvfp4(weight, awq=False, padded=True):
    """`awq` moves a random scale out of each column. `padded` fills both axes up to multiples of 16."""
    rows, columns = weight.shape
    column_scale = (0.5 + torch.rand(columns)).bfloat16() if awq else torch.ones(columns)
    blocks = pad(weight / column_scale, (0, -columns % 16, 0, -rows % 16 if padded else 0)).unflatten(1, (-1, 16))
    overall = blocks.abs().max() / (6 * FP8_MAX)
    scales = (blocks.abs().amax(2) / (6 * overall)).to(torch.float8_e4m3fn).float()
    steps = (scales * overall)[..., None]
    nearest = (blocks.abs()[..., None] - steps[..., None] * FP4_VALUES).abs().argmin(-1)
    codes = (nearest + 8 * (blocks < 0)).flatten(1)
    value = (blocks.sign() * FP4_VALUES[nearest] * steps).flatten(1)[:rows, :columns] * column_scale
    beside = {
        "weight_scale": in_tiles(scales).to(torch.float8_e4m3fn),
        "weight_scale_2": overall,
        "comfy_quant": describe("nvfp4", full_precision_matrix_mult=True),
    }
    packed = (16 * codes[:, 0::2] + codes[:, 1::2]).to(torch.uint8)
    return Stored(packed, beside | ({"pre_quant_scale": column_scale} if awq else {}), value)


def in_tiles(scales):
    """Put each of nvfp4's scales at its offset, in a table of whole tiles of 128 x 4."""
    row, column = torch.arange(scales.shape[0])[:, None], torch.arange(scales.shape[1])
    down, across = math.ceil(len(row) / 128), math.ceil(len(column) / 4)
    tile = row // 128 * across + column // 4
    flat = torch.zeros(down * across * 512)
    flat[512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4] = scales
    return flat.view(128 * down, 4 * across)


def describe(name, **fields):
    return torch.tensor(list(json.dumps({"format": name, **fields}).encode()), dtype=torch.uint8)
