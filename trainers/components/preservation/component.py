"""The preservation component. It uses public names only, so you can copy this file and change it."""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from h3core import ConfigError, Sample
from h3core.config.schema import setting, under
from h3core.data.scan.survey import Survey
from h3core.sampling import Latents
from h3core.trainers.components import (
    BLANK,
    VARIED_PROMPTS,
    BaseClip,
    Component,
    Consult,
    Example,
    Prompt,
    Protection,
    StepNeeds,
    StoredSampling,
    check_other_prompts,
    derive_seed,
    optional_resolution,
    spread,
    trigger_pattern,
    with_class_words,
)

if TYPE_CHECKING:
    from h3core.trainers import BasicTrainer

MOST_CLASS_CAPTIONS = 16  # where each costs a generated clip
MOST_REFERENCES = 8  # sets of them; each needs its own blank prompt
# The guidance gap is a prediction's distance from the blank prompt's, so every third sample preserves that prompt.
BLANK_INTERVAL = 3
STORED_STEP = "stored step"  # the column in which a swapped sample carries it


def largest_forms(items: Sequence[Any]) -> list[Any]:
    """Keep one item for each clip: under mixed sizes, the largest that is drawn before the late steps."""
    clips: dict[int, list[Any]] = defaultdict(list)
    for place, item in enumerate(items):
        clips[item.form.clip if item.form else -1 - place].append(item)
    return [max(own, key=lambda i: (not i.form or i.form.share > 0, *i.cut.shape)) for own in clips.values()]


@dataclass
class Preservation(Component):
    """Swap a share of the samples for ones with other prompts, and train those toward the frozen base's prediction.

    Its options are the keys of a trainer's `preservation` section.
    """

    share: float = setting(0.375, "The share of the samples that are swapped for preserved prompts.", least=0, most=0.9)
    weight: float = setting(2.0, "Multiplies the loss of those samples, which is far below the data's.", above=0)
    prompts: list[str] = setting(list, "Prompts whose results must not change. Give at most 1,000.")
    class_word: str | None = setting(
        None, "Also preserve the captions, with this text in place of the trigger word. For example: `a woman`."
    )
    builtin_prompts: bool | None = setting(
        None, "Also preserve a varied list of prompts. Default: only if you give neither prompts nor a class word."
    )
    latents: Literal["generated", "own"] = setting(
        "generated", "Preserve the prompts on clips that the base generates once, or on your own training clips."
    )
    num_inference_steps: int | None = setting(
        None, "The sampling steps with which those clips are generated. Default: 12.", least=2, most=10_000
    )
    targets: Literal["predicted", "stored"] = setting(
        "predicted",
        "Let the base predict each sample's target, or train on the steps and predictions that were stored when it "
        "generated the clips. That saves a pass for each sample.",
    )
    resolution: Any = setting(
        None, "Generate the clips at this size, if it is smaller than most training clips.", parse=optional_resolution
    )
    num_frames: int | None = setting(
        None, "Generate clips of this many frames, if most training clips are longer. 1 makes stills.", least=1
    )

    stage = "sample"

    def __post_init__(self) -> None:
        if self.builtin_prompts is None:
            self.builtin_prompts = not (self.prompts or self.class_word)
        self.changes_examples = self.share > 0
        with under("resolution"):
            self.resolution = optional_resolution(self.resolution)
        self.preserved: list[str] = []  # all the prompts
        self.references: list[tuple[Any, ...]] = [()]  # in ref2va, the prompts take these in turn
        self.to_generate: tuple[BaseClip, ...] = ()

    @property
    def needs(self) -> StepNeeds:
        if not self.share:
            return StepNeeds()
        blanks = [Prompt(BLANK, references) for references in self.references]
        prompts, clips = (*blanks, *map(self.prompt, range(len(self.preserved)))), self.to_generate
        passes = self.share * (self.targets == "predicted")
        return StepNeeds(no_grad_passes=passes, base=True, swapped_share=self.share, prompts=prompts, clips=clips)

    @property
    def protection(self) -> Protection:
        return Protection(preserves=self.share > 0, generates_clips=self.share > 0 and self.latents == "generated")

    def check(self, config: Any) -> None:
        words = config.trigger_words()
        with under("prompts"):
            check_other_prompts(self.prompts, words)
        if self.class_word is not None:
            with under("class_word"):
                if not words:
                    raise ConfigError("", "replaces the trigger word. Set trigger_word too.")
                check_other_prompts(self.class_word, words)
        if not self.share:
            return
        if not (self.prompts or self.swaps_words(config) or self.builtin_prompts):
            problem = "is false, which leaves no prompt to preserve. Give some prompts, or set the share to 0."
            raise ConfigError("builtin_prompts", problem)
        given = {key: getattr(self, key) for key in ("num_inference_steps", "resolution", "num_frames")}
        for key, value in (given | {"targets": self.targets == "stored"}).items():
            if value and self.latents == "own":
                raise ConfigError(key, "has no effect, since no clips are generated for `own` latents.")

    def swaps_words(self, config: Any) -> bool:
        """Whether captions are preserved, with class words in place of the trigger words."""
        return any(subject.class_word or self.class_word for subject in config.all_subjects())

    def setup(self, trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> None:
        self.trainer, cfg = trainer, trainer.cfg
        if self.resolution or self.num_frames:
            self._check_size(trainer)
        own = set(cfg.attn_config.adapters or ())
        sharing = [other.cfg for other in trainers if not own or own & set(other.cfg.attn_config.adapters or ())]
        # A prompt with the trigger word of a trainer of the same weights would train that word back to the base.
        self.triggers = [trigger_pattern(word) for other in (cfg, *sharing) for word in other.trigger_words()]
        unread_captions = [f"{' '.join(cfg.trigger_words())} {number}" for number in range(MOST_CLASS_CAPTIONS)]
        self.choose_prompts(unread_captions, (cfg.num_frames, *cfg.resolution))

    def _check_size(self, trainer: BasicTrainer) -> None:
        try:
            trainer.shared_modules.geometry.check_sizes(self)
        except ConfigError as error:
            key = self.key if self.key == "objectives" else f"preservation_{error.key}"
            raise ConfigError(key, f"the preserved clips' {error.key} {error.problem}") from None

    def select_data(self, survey: Survey) -> Survey:
        if not self.share:
            return survey
        pictures = largest_forms([item for item in survey.train if item.has_video] or survey.train)
        ((usual_shape, _),) = Counter(item.cut.shape for item in pictures).most_common(1)
        self.references = self.choose_references(survey, usual_shape)
        clashing = self.choose_prompts([caption for item in survey.train for caption in item.captions], usual_shape)
        if clashing:
            message = "%d prompt(s) have a trigger word of this run, and are not preserved, such as %.200r."
            self.trainer.logger.warning(message, len(clashing), clashing[0])
        if not self.preserved:
            fix = "Give preservation_prompts without it, or choose a rarer word."
            raise ConfigError("trigger_word", f"every prompt to preserve has a trigger word in it. {fix}")
        return survey

    def choose_references(self, survey: Survey, shape: tuple[int, int, int]) -> list[tuple[Any, ...]]:
        """Borrow references from the training items, so that no swapped sample is larger than the largest of those."""
        if self.trainer.cfg.task != "ref2va":
            return [()]
        geometry, items = self.trainer.shared_modules.geometry, survey.train
        if self.latents == "own":
            return [min((item.conditions for item in items), key=lambda own: sum(each.rows(geometry) for each in own))]
        usual = (item.conditions for item in items if (item.cut.num_frames, item.cut.height, item.cut.width) == shape)
        return spread(list(dict.fromkeys(usual)), MOST_REFERENCES)

    def prompt(self, index: int) -> Prompt:
        """Pair a preserved prompt with its references."""
        return Prompt(self.preserved[index], self.references[index % len(self.references)])

    def choose_prompts(self, captions: Sequence[str], shape: tuple[int, int, int]) -> list[str]:
        """Settle the prompts and their clips. Return the user's prompts that are left out for a trigger word."""
        given, cfg = list(self.prompts), self.trainer.cfg
        if self.swaps_words(cfg):
            captions = list(dict.fromkeys(captions))
            captions = spread(captions, MOST_CLASS_CAPTIONS) if self.latents == "generated" else captions
            given += [with_class_words(caption, cfg.all_subjects(), self.class_word) for caption in captions]
        clashing = [prompt for prompt in given if any(word.search(prompt) for word in self.triggers)]
        chosen = [prompt for prompt in given if prompt not in clashing]
        if self.builtin_prompts:
            chosen += [prompt for prompt in VARIED_PROMPTS if not any(word.search(prompt) for word in self.triggers)]
        self.preserved = list(dict.fromkeys(chosen))
        if self.latents == "generated":
            prompts, steps = map(self.prompt, range(len(self.preserved))), self.num_inference_steps or 12
            height, width = min(self.resolution or shape[1:], shape[1:], key=math.prod)
            shape, stores = (min(self.num_frames or shape[0], shape[0]), height, width), self.targets == "stored"
            self.to_generate = tuple(BaseClip(text, *shape, steps, references, stores) for text, references in prompts)
        return clashing

    def start(self, clips: Sequence[Latents]) -> None:
        self.clips = clips

    def swap(self, sample: Sample, number: int) -> Sample:
        count = len(self.preserved)
        epoch, place = divmod(number, count)
        order = random.Random(derive_seed(self.trainer.cfg.seed, "preservation", epoch)).sample(range(count), count)
        text, references = self.prompt(order[place])
        text = BLANK if (number + 1) % BLANK_INTERVAL == 0 else text
        sample = self.trainer.shared_modules.with_prompt(sample, text, references)
        if not self.clips:
            return sample
        clip = self.clips[order[place]]
        if isinstance(clip, StoredSampling):
            step = random.Random(sample.seed).choice(clip.blank_steps if text == BLANK else clip.steps)
            sample = replace(sample, columns=sample.columns | {STORED_STEP: step})
        return replace(sample, file="a clip that the base generated", video=clip.video, audio=clip.audio)

    def __call__(self, noised: Example, consult: Consult) -> Example:
        predicts = self.share and self.targets == "predicted"
        if step := noised.sample.columns.get(STORED_STEP):
            noised = step._replace(sample=noised.sample)
        elif predicts and (base := consult(noised, base=True, wanted=noised.sample.swapped)):
            noised = noised._replace(video=noised.video.toward(base[0]), audio=noised.audio.toward(base[1]))
        else:
            return noised
        return noised._replace(  # both streams, even one that the trainer does not learn
            video=replace(noised.video, weight=self.weight, name="preservation_video_loss"),
            audio=replace(noised.audio, weight=self.weight, name="preservation_audio_loss"),
        )
