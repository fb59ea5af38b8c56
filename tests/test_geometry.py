"""Frame, row and order arithmetic, against the stock pipeline's where it has one."""

import itertools
from collections import Counter

import torch
from diffusers.modular_pipelines.minimax_h3 import modular_pipeline as stock
from hypothesis import given
from hypothesis import strategies as st

from h3core.data.order import StreamSampler
from h3core.geometry import Geometry
from h3core.packing import Text, pack

GEOMETRY = Geometry()


@given(st.integers(5, 2000))
def test_frame_counts(available):
    frames = GEOMETRY.longest_fit(available)
    assert frames == stock.align_num_frames(frames, 17, 5)
    assert frames <= available < frames + 17
    assert GEOMETRY.latent_frames(frames) == stock.video_latent_num_frames(frames, 17, 5)
    assert GEOMETRY.frames_of(GEOMETRY.latent_frames(frames)) == frames
    assert GEOMETRY.audio_samples(frames) == 800 * stock.audio_latent_num_frames(frames)


def test_rows_of_the_usual_sizes():
    assert [256 + GEOMETRY.media_rows(124, *size) for size in ((480, 832), (768, 1344))] == [15_100, 37_966]


@given(st.floats(0.25, 4))
def test_buckets_keep_area_and_shape(aspect):
    height, width = GEOMETRY.bucket((480, 832), aspect)
    assert height % 32 == width % 32 == 0
    assert 0.92 < height * width / (480 * 832) < 1.08
    assert 0.92 < width / height / aspect < 1.08


def test_the_usual_shapes_get_the_usual_buckets():
    assert [GEOMETRY.bucket((480, 832), aspect) for aspect in (16 / 9, 9 / 16, 1)] == [
        (480, 832),
        (832, 480),
        (640, 640),
    ]


@given(
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
    st.tuples(*[st.integers(1, 4)] * 4),
    st.sampled_from([0.1, 0.5]),
)
def test_the_layout_says_what_the_tensors_say(tags, sizes, audio_time):
    frames, rows, columns, audio = sizes
    inputs = pack(
        Text(torch.zeros(len(tags), 2), torch.tensor(tags)),
        torch.zeros(frames * rows * columns, 96),
        torch.zeros(2 * audio, 32),
        latent_shape=(frames, 2 * rows, 2 * columns),
        patch_size=(1, 2, 2),
        video_time=0.1,
        audio_time=audio_time,
        device=torch.device("cpu"),
    )
    layout = inputs["layout"]
    by_row = [(run.tag, run.time_index) for run in layout.runs for _ in range(run.length)]
    assert by_row == list(zip(inputs["token_tags"].tolist(), inputs["timestep_indices"].tolist(), strict=True))
    assert (layout.latent_frames, layout.rows_per_frame, layout.video_start) == (
        frames,
        rows * columns,
        len(tags) + 2 * audio,
    )


@given(st.lists(st.integers(1, 3), min_size=1, max_size=9), st.integers(1, 3), st.integers(0, 40), st.integers(0, 5))
def test_the_stream_of_samples(repeats, group_size, position, seed):
    groups = [index // group_size for index in range(len(repeats))]

    def sampler(**options):
        return StreamSampler(groups, repeats, seed=seed, **{"batch_size": 2} | options)

    stream = list(itertools.islice(sampler().stream(0), 120))
    epoch = [draw.item for draw in stream[sum(repeats) : 2 * sum(repeats)]]
    assert Counter(epoch) == dict(enumerate(repeats))
    for item, following in itertools.pairwise(epoch):  # a group's members follow one another
        if item + 1 < len(repeats) and groups[item + 1] == groups[item] and repeats[item + 1] >= repeats[item]:
            assert following == item + 1
    ranks = [sampler(rank=rank, world_size=2, batches_per_step=3) for rank in (0, 1)]
    for rank in ranks:
        rank.position = position
    step = [draw for rank in ranks for batch in itertools.islice(rank, 3) for draw in batch]
    assert step == stream[position : position + 12]
