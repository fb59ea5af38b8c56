"""A guide and a box of given rows, through every way of running the blocks, against the stock model."""

import pytest
import torch

from h3core.custom_modules import AttnConfig
from h3core.custom_modules.modulation import MOST_RUNS, gathered, runs_between, table_runs
from h3core.packing import Condition, Guide, Text, condition_rows, pack
from tests.custom_modules.test_memory import MIXED, PLANS, folder, ours, stock_like  # noqa: F401
from tests.custom_modules.test_routing import ROUTING
from tests.custom_modules.test_transformer import CHUNKED, outputs_and_gradients
from tests.support import TRANSFORMER, stock_only

# ruff: noqa: F811  `folder` is a fixture

FRAMES, SIDE, PER_FRAME, PATCH = 7, 6, 9, (1, 2, 2)


def edited_inputs():
    """A short guide, a whole one with sound, and a box of 3 x 1 rows that is generated in each frame."""
    guides = [
        Guide(torch.randn(24, 1, SIDE, SIDE), None, 10),
        Guide(torch.randn(24, FRAMES, SIDE, SIDE), torch.randn(2, 32, 4)),
    ]
    given_video, given_audio = condition_rows(guides, PATCH, torch.Generator())
    times = torch.full((FRAMES, 3, 3), 0.999)
    times[..., 1] = 0.2
    return pack(
        Text(torch.randn(3, TRANSFORMER["text_dim"]), torch.ones(3, dtype=torch.long)),
        torch.cat([*given_video, torch.randn(FRAMES * PER_FRAME, 96)]),
        torch.cat([*given_audio, torch.randn(74, 32)]),
        latent_shape=(FRAMES, SIDE, SIDE),
        patch_size=PATCH,
        video_time=0.2,
        audio_time=0.4,
        device=torch.device("cpu"),
        conditions=guides,
        video_row_times=times.flatten(),
    )


def places_in_clip(inputs):
    """Each row's place in the target video, found by its position. -1 for rows that are no part of a whole video."""
    positions, count = inputs["position_ids"], FRAMES * PER_FRAME
    same = (positions[:, None] == positions[-count:]).all(-1) & (inputs["token_tags"] == 0)[:, None]
    places = torch.where(same.any(1), same.int().argmax(1), -1)
    assert (places >= 0).sum() == 2 * count
    return places


def under_mask(stock, mask, blocks):
    for index in blocks:
        stock.transformer_blocks[index].attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args[:2], {"attention_mask": mask}), with_kwargs=True
        )
    return stock


def assert_as_stock(found, stock, inputs):
    torch.testing.assert_close(found, outputs_and_gradients(stock, stock_only(inputs)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("plans", "mlp"), [(None, "plain"), (PLANS["attention"], CHUNKED), (MIXED, CHUNKED)])
def test_every_memory_setting_gives_the_stock_gradients(folder, plans, mlp):
    model, inputs = ours(folder, plans), edited_inputs()
    assert len(inputs["layout"].runs) > MOST_RUNS
    with model.activate(AttnConfig(mlp=mlp)):
        found = outputs_and_gradients(model, inputs)
    assert_as_stock(found, stock_like(model, folder), inputs)


def test_compiled_blocks_give_the_stock_gradients(folder):
    model, inputs = ours(folder, None), edited_inputs()
    model.compile_repeated_blocks(backend="aot_eager")
    found = outputs_and_gradients(model, inputs)
    assert not model.block_compiler.has_failed
    assert_as_stock(found, stock_like(model, folder), inputs)


def test_a_whole_guide_skips_the_blocks_in_the_same_rows_as_its_target(folder):
    model, inputs = ours(folder, MIXED), edited_inputs()
    with model.activate(AttnConfig(routing=ROUTING)), model.collect() as reports:
        found = outputs_and_gradients(model, inputs)
    places = places_in_clip(inputs)
    passes = (places < 0) | torch.isin(places, reports["chosen"][0])
    stock = under_mask(stock_like(model, folder), passes[None], (1, 2))
    for index in (1, 2):
        block = stock.transformer_blocks[index]
        block.register_forward_hook(lambda _, args, output: torch.where(passes[:, None], output, args[0]))
    assert_as_stock(found, stock, inputs)


def test_sparse_attention_sees_the_same_frames_of_a_whole_guide_and_of_its_target(folder):
    model, inputs = ours(folder, MIXED), edited_inputs()
    with model.activate(AttnConfig(attention={"type": "frames", "frames": ["first"], "window": 1})):
        found = outputs_and_gradients(model, inputs)
    frame = places_in_clip(inputs) // PER_FRAME
    mask = (frame[:, None] < 0) | (frame <= 0) | ((frame[:, None] - frame).abs() <= 1)
    stock = stock_like(model, folder)
    assert_as_stock(found, under_mask(stock, mask[None, None], range(len(stock.transformer_blocks))), inputs)


def test_a_guide_follows_the_keyframes_and_must_lie_within_its_target():
    def packed(*conditions):
        video, audio = condition_rows(conditions, PATCH, torch.Generator())
        rows = torch.cat([*video, torch.zeros(FRAMES * PER_FRAME, 96)]), torch.cat([*audio, torch.zeros(74, 32)])
        sizes = {"latent_shape": (FRAMES, SIDE, SIDE), "patch_size": PATCH, "device": torch.device("cpu")}
        text = Text(torch.zeros(3, 8), torch.ones(3, dtype=torch.long))
        return pack(text, *rows, video_time=0.2, audio_time=0.4, conditions=conditions, **sizes)

    frame = torch.zeros(24, 1, SIDE, SIDE)
    inputs = packed(Condition("first", frame), Condition("last", frame), Guide(frame, None, 21), Guide(frame))
    _, first, last, at_end, at_start, *_ = (inputs["position_ids"][s.in_sequence] for s in inputs["layout"].segments)
    torch.testing.assert_close((at_start, at_end), (first, last))
    for conditions, words in (
        ([Guide(frame), Condition("first", frame)], "order of their rows"),
        ([Guide(frame, None, 22)], "outside its target"),
        ([Guide(None, torch.zeros(2, 32, 37), 1)], "outside its target"),
        ([Guide(torch.zeros(24, FRAMES, SIDE, SIDE), None, 1)], "outside its target"),
        ([Guide(frame[..., :2])], "latents large"),
    ):
        with pytest.raises(ValueError, match=words):
            packed(*conditions)


def test_a_box_takes_a_few_calls_whatever_part_of_the_rows_a_process_has():
    inputs = edited_inputs()
    table_rows = inputs["timestep_indices"] * 3 + inputs["token_tags"]
    runs = gathered(table_runs(inputs["layout"]), table_rows)
    assert len(runs) == 1
    for start, stop in ((0, len(table_rows)), (5, 200)):
        rows = [torch.as_tensor(row).expand(length) for length, row in runs_between(runs, start, stop)]
        assert torch.equal(torch.cat(rows), table_rows[start:stop])
