"""Guides: a picture, video or sound that the model is shown at the target's own positions."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from h3core.config.schema import find_object, under
from h3core.data.config import DataConfig
from h3core.data.items import GuideItem, Item
from h3core.data.scan.survey import Survey
from h3core.data.sources.unused import some_of
from h3core.errors import ConfigError, suggest
from h3core.files import digest
from h3core.geometry import FPS
from h3core.trainers.components import Component, StepNeeds
from h3core.trainers.components.config import ComponentKeys

if TYPE_CHECKING:
    from h3core.trainers.basic import BasicTrainer

FROM_THE_CLIP = ("start", "frame", "sound")
INNER_FRAMES = 3  # of each clip, evenly spaced. Each is encoded by itself


class Guides(Component):
    """Makes guides from the clips themselves, and says how often a sample gets each guide. The dataset draws them."""

    stage = "condition"
    in_sampling = True
    changes_examples = False

    def __init__(self, config: DataConfig) -> None:
        self.config, self.shares = config, {name: share for name, share in config.guide_from.items() if share}

    @property
    def needs(self) -> StepNeeds:
        config, lengths = self.config, {"start": self.config.guide_start_frames, "frame": 1, "sound": 0}
        made = max((lengths.get(name, config.num_frames) for name in self.shares), default=0)
        return StepNeeds(guide_frames=made + (config.num_frames if config.guide_dir or config.guide_column else 0))

    def setup(self, trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> None:
        self.logger, self.geometry = trainer.logger, trainer.shared_modules.geometry
        if "start" in self.shares:
            with under("guide_start_frames"):
                self.geometry.check_num_frames(self.config.guide_start_frames)
        with under("guide_from"):
            self.code = {name: code_of(name) for name in self.shares if name not in FROM_THE_CLIP}

    def select_data(self, survey: Survey) -> Survey:
        config = self.config
        unguided = list(dict.fromkeys(item.file for item in survey.train if not item.guides))
        if not any(item.guides for item in survey.train):
            keys = {"guide_column": config.guide_column, "guide_frame": config.guide_frame is not None}
            keys["guide_dropout"] = bool(config.guide_dropout and not self.shares)
            for key in (key for key, is_set in keys.items() if is_set):
                raise ConfigError(key, "has no effect, since no clip has a guide. Set guide_dir, or remove it.")
        elif unguided:
            self.logger.warning("These files have no guide file, and are trained without one: %s.", some_of(unguided))
        if not (self.shares or config.guide_dropout):
            return survey
        for name in self.shares:
            able = {item.file for item in survey.train if self.made_from(item, name)}
            if bare := list(dict.fromkeys(item.file for item in survey.train if item.file not in able)):
                problem = "A `start` needs a longer clip, a `frame` needs a clip, and a `sound` a clip with sound."
                if not able:
                    raise ConfigError(f"guide_from.{name}", f"no clip can give this guide. {problem}")
                self.logger.warning("No guide `%s` can be made of %s. %s", name, some_of(bare), problem)
        train, held_out = (list(map(self.with_draws, items)) for items in (survey.train, survey.held_out))
        return replace(survey, train=train, held_out=held_out)

    def with_draws(self, item: Item) -> Item:
        """Add the guides that are made from the clip. A draw has the clip's guide files, and at most one of those."""
        guides, files, draws = list(item.guides), tuple(range(len(item.guides))), []
        for name, share in self.shares.items():
            made = self.made_from(item, name)
            draws += [(share / len(made), (*files, len(guides) + place)) for place in range(len(made))]
            guides += made
        draws.append((1 - sum(share for share, _ in draws), files))
        draws = [
            *((share * (1 - self.config.guide_dropout), own) for share, own in draws),
            (self.config.guide_dropout, ()),
        ]
        return replace(item, guides=tuple(guides), guide_draws=tuple(draw for draw in draws if draw[0] > 1e-9))

    def made_from(self, item: Item, name: str) -> list[GuideItem]:
        """Make the guides of one kind, of which a draw picks one. There are none if the item cannot give them."""
        cut, length = item.cut, self.config.guide_start_frames
        bare = Item(item.file, item.path, cut, item.video_id, item.audio_id, item.picture, item.audio_path)
        bare = replace(bare, audio_track=item.audio_track)

        def frames(first: int, count: int) -> Item:
            part = replace(cut, start=cut.start + first * cut.frame_stride / FPS, num_frames=count)
            return replace(bare, cut=part, video_id=digest(item.video_id, asdict(part)), audio_id=None)

        if not item.has_video:
            return []
        if name == "sound":
            return [GuideItem(0, None, bare, self.geometry.audio_latents(cut.num_frames))] if item.has_audio else []
        if name == "start":
            sound = (bare, self.geometry.audio_latents(length)) if item.has_audio else (None, 0)
            return [GuideItem(0, frames(0, length), *sound)] if cut.num_frames > length else []
        if name == "frame":
            places = ((index + 1) * cut.num_frames // (INNER_FRAMES + 1) for index in range(INNER_FRAMES))
            return [GuideItem(place, frames(place, 1)) for place in places if place]
        return [
            GuideItem(0, replace(bare, transform=name, video_id=digest(item.video_id, self.code[name]), audio_id=None))
        ]


def code_of(name: str) -> str:
    """Describe a user's function by the text of its module, so that a changed function is encoded again."""
    function = find_object(name, {})
    if not callable(function):
        raise ConfigError("", f"{name} is not a function.")
    try:
        return digest(name, inspect.getsource(inspect.getmodule(function) or function))
    except (OSError, TypeError):  # it is compiled, or was typed into a console
        return name


@dataclass(kw_only=True)
class GuideKeys(ComponentKeys):
    """The `guide_` keys are keys of the data, since a guide is cut together with its clip."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, share in self.guide_from.items():
            with under(f"guide_from.{name}"):
                if name not in FROM_THE_CLIP and ":" not in str(name):
                    raise ConfigError(
                        "", f"unknown key. {suggest(str(name), FROM_THE_CLIP)} Or give package.module:function."
                    )
                if share < 0:
                    raise ConfigError("", f"must be at least 0, got {share}.")
        if sum(self.guide_from.values()) > 1 + 1e-9:
            raise ConfigError("guide_from", "the shares must add up to at most 1.")
        if self.guide_start_frames != DataConfig.guide_start_frames and not self.guide_from.get("start"):
            raise ConfigError("guide_start_frames", "has no effect unless guide_from has `start`.")

    def components_from_keys(self) -> list[Component]:
        return [*super().components_from_keys(), Guides(self)]
