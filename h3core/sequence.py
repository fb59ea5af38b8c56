"""A sample, and the training example that is made of it. Training, validation and sampling all predict from one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from h3core.compat.fields import with_released_fields
from h3core.flow import Noised
from h3core.layout import current_layout
from h3core.packing import AnyCondition, Condition, Text, pack

Prediction = tuple[torch.Tensor, torch.Tensor]  # the video's and the audio's velocity, each (1, rows, channels)


class Conditioning(NamedTuple):
    """Some conditions, and a caption as it is encoded together with them."""

    text: Text
    conditions: tuple[Condition, ...]


@with_released_fields
@dataclass(frozen=True)
class Sample:
    """One clip, still or sound with one caption, as normalised float32 latents on the host."""

    file: str
    caption: str
    video: torch.Tensor  # (channels, latent frames, height, width)
    audio: torch.Tensor  # (2, channels, latents)
    text: Text
    has_audio: bool  # if not, `audio` is encoded silence and must get no loss
    seed: int  # for this draw's noise
    has_video: bool = True  # if not, `video` is encoded black and must get no loss
    conditions: tuple[AnyCondition, ...] = ()  # `text` and `blank` were encoded with those that are no guides
    blank: Text | None = None  # the blank prompt, if the trainer `uses_blank`
    mask: torch.Tensor | None = None  # (latent frames or 1, height, width): each latent's weight in the loss
    #: The manifest's further columns. A CSV file's cells are text, and an empty cell is None.
    columns: dict[str, Any] = field(default_factory=dict)
    swapped: bool = False  # a component has put it in the place of one of the dataset's samples
    unshown: Conditioning | None = None  # conditions that are encoded for a component, and that the model is not shown
    inpaint_mask: torch.Tensor | None = None  # (latent frames, height, width): 1 is generated, and 0 may be given


class Example(NamedTuple):
    """All that one pass is given and is trained toward. `_replace` makes a changed copy.

    Attributes:
        sample: the caption, the conditions and the clean latents. In sampling the latents are zeros of the right
            shapes, and `has_video` and `has_audio` are false.
        video: the target's noised picture. Each row can have its own time (`row_times`) and loss weight (`mask`).
        audio: the same for the target's sound.
        level: the base noise level, from 0 for clean to 1 for pure noise.
        condition_rows: the video rows and the audio rows of `sample.conditions`. They get no loss.
    """

    sample: Sample
    video: Noised
    audio: Noised
    level: float
    condition_rows: tuple[list[torch.Tensor], list[torch.Tensor]]

    def pack(self, patch_size: tuple[int, int, int], device: torch.device, text: Text | None = None) -> dict[str, Any]:
        """Build the transformer's keyword arguments, with the sample's caption or with `text`."""
        given_video, given_audio = ([rows.to(self.video.rows.device) for rows in part] for part in self.condition_rows)
        return pack(
            text or self.sample.text,
            torch.cat([*given_video, self.video.rows]),
            torch.cat([*given_audio, self.audio.rows]),
            latent_shape=tuple(self.sample.video.shape[1:]),
            patch_size=patch_size,
            video_time=self.video.time,
            audio_time=self.audio.time,
            device=device,
            conditions=self.sample.conditions,
            video_row_times=self.video.row_times,
            audio_row_times=self.audio.row_times,
        )

    def has_inputs_of(self, other: Example) -> bool:
        """Whether the model is shown the same in both examples, whatever their targets and weights."""

        def inputs(example: Example) -> list[torch.Tensor]:
            streams, (given_video, given_audio) = (example.video, example.audio), example.condition_rows
            times = (torch.as_tensor(each.time if each.row_times is None else each.row_times) for each in streams)
            return [example.sample.text.embeds, *(each.rows for each in streams), *times, *given_video, *given_audio]

        ours, theirs = inputs(self), inputs(other)
        pairs = zip(ours, theirs, strict=True)
        return len(ours) == len(theirs) and all(a is b or torch.equal(a, b.to(a.device)) for a, b in pairs)

    def predict(self, transformer: torch.nn.Module, inputs: dict[str, Any]) -> Prediction:
        """Run the transformer on this example's packed `inputs`, and return the velocities of the target's rows."""
        described = inputs["token_tags"], inputs["timestep_indices"], inputs["position_ids"]
        layout = current_layout(inputs.get("layout"), *described)
        arguments = inputs | {"layout": layout}
        if not hasattr(transformer, "attn_config"):  # the stock class takes none
            del arguments["layout"]
        video, audio = transformer(**arguments, return_dict=False)
        starts = {part.modality: part.in_modality.start for part in layout.segments if part.role == "target"}
        if not starts:  # the inputs were built by hand, in H3's order
            starts = {"video": -len(self.video.rows), "audio": -len(self.audio.rows)}
        return video[:, starts["video"] :], audio[:, starts["audio"] :]
