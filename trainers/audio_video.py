"""Flow matching on picture and sound."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from h3core.config.schema import Unset, setting
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.data.conditions import Source
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.scan.captions import BLANK
from h3core.data.scan.prompts import Edit
from h3core.data.scan.survey import Skipped, Survey
from h3core.errors import ConfigError
from h3core.media.clip import Clip
from h3core.sampling import Latents, Sampler
from h3core.trainers import trainer_config
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.contract.needs import StepNeeds
from h3core.trainers.noise import NoiseConfig, noise_sample
from h3core.trainers.objectives import AudioAnchor, BaseTarget, GuidanceLoss, NoisedSample, Objective, TeacherMatching
from h3core.trainers.shared import SharedModules

PRESERVED_SCALE = 2.0  # 4 overshoots where the base holds the training clips' own latents in place
GUIDANCE_KEYS = {
    "guidance_loss_scale": (1, 4),
    "guidance_loss_source": ("live",),
    "guidance_loss_min_level": (0,),
    "guidance_loss_share": (1,),
}
# The keys that a listed objective replaces, each with the values at which nothing is lost by that.
REPLACED_KEYS: dict[Any, dict[str, tuple[Any, ...]]] = {
    GuidanceLoss: GUIDANCE_KEYS,
    TeacherMatching: GUIDANCE_KEYS,  # the teacher's predictions have the guidance built in
    AudioAnchor: {"audio_anchor_weight": (0,)},
}


class AudioVideoTrainer(BasicTrainer):
    """Flow matching on picture and sound, with validation and the health report.

    `forward_step` is `add_noise`, `apply_objectives`, `predict` and `compute_loss`; a subclass replaces a part.
    """

    @dataclass(kw_only=True)
    class TrainerConfig(BasicTrainer.TrainerConfig):
        audio_loss_weight: float = setting(1.0, "The loss is the video mean plus this times the audio mean.", least=0)
        guidance_loss_scale: float = setting(
            Unset(4.0),
            f"The guidance to keep built in. 1 is the plain flow loss. Unset beside preservation: {PRESERVED_SCALE:g}.",
            least=1,
        )
        guidance_loss_source: Literal["live", "base"] = setting("live", "The model that predicts the blank prompt.")
        guidance_loss_min_level: float = setting(
            0.0, "Below this base noise level, save the blank prompt's forward pass; try 0.15.", least=0, most=1
        )
        guidance_loss_share: float = setting(
            1.0,
            "Make that pass for this share of the samples, with its correction scaled up to match.",
            above=0,
            most=1,
        )
        audio_anchor_weight: float = setting(0.0, "Where sound has no loss, hold it to the frozen base's.", least=0)
        prior_preservation: Literal["data", "base"] | None = setting(
            None, "Makes this a class dataset, trained against its own data or the frozen base's prediction."
        )
        noise: NoiseConfig = setting(NoiseConfig, "The noise levels. Default: those of inference.")
        still_noise: NoiseConfig | None = setting(None, "The same for stills. Default: `noise`.")
        health_samples: int | None = setting(
            None, "Samples that the health report measures; 0 turns it off. Default: 16 held out, or else 4.", least=0
        )

        def __post_init__(self) -> None:
            super().__post_init__()
            for spec in self.objectives:
                for key, harmless in REPLACED_KEYS.get(spec.target, {}).items():
                    if getattr(self, key) not in harmless:
                        raise ConfigError(key, f"has no effect beside {spec.type} in `objectives`. Remove one of them.")
            if self.prior_preservation and self.preserved_share:
                problem = "is for the trainer of the concept, and this one has a class dataset. Move it there."
                raise ConfigError(self.preservation_keys()[0], problem)

        def resolve_beside(self, trainers: Sequence[trainer_config.TrainerConfig]) -> None:
            if isinstance(self.guidance_loss_scale, Unset):
                is_replaced = any(REPLACED_KEYS.get(spec.target) is GUIDANCE_KEYS for spec in self.objectives)
                is_lowered = any(trainer.preserved_share for trainer in trainers) and not is_replaced
                self.guidance_loss_scale = PRESERVED_SCALE if is_lowered else float(self.guidance_loss_scale)

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=1)

    def objectives(self) -> list[Objective]:
        """The objectives that the config's own keys ask for, in the order that they are applied."""
        cfg = self.cfg
        objectives: list[Objective] = []
        has_teacher = any(spec.target is TeacherMatching for spec in cfg.objectives)
        if cfg.prior_preservation == "base":
            objectives.append(BaseTarget())
        elif cfg.guidance_loss_scale > 1 and not has_teacher:
            from_base = cfg.guidance_loss_source == "base"
            objectives.append(
                GuidanceLoss(cfg.guidance_loss_scale, from_base, cfg.guidance_loss_min_level, cfg.guidance_loss_share)
            )
        if cfg.audio_anchor_weight:
            objectives.append(AudioAnchor(cfg.audio_anchor_weight))
        return objectives

    @property
    def built_in_guidance(self) -> float:
        listed = [objective.scale for objective in self.listed_objectives if isinstance(objective, GuidanceLoss)]
        return listed[-1] if listed else self.cfg.guidance_loss_scale

    def validate_beside(self, trainers: Sequence[BasicTrainer]) -> None:
        """Warn of guidance that has no effect, or that overshoots since the base keeps the blank prompt in place."""
        if {GuidanceLoss, BaseTarget} <= set(map(type, self.all_objectives())):
            self.logger.warning(
                "trainers.%d is trained toward the base, so its guidance loss only costs time. Remove guidance_loss "
                "from its objectives, or set guidance_loss_scale to 1.",
                self.index,
            )
            return
        if any(isinstance(part, BaseTarget) for trainer in trainers for part in trainer.all_objectives()):
            holder = "a class dataset"
        elif any(trainer.cfg.preserved_share and not trainer.cfg.generates_clips for trainer in trainers):
            holder = "preservation on the training clips' own latents"
        else:
            return
        scales = [part.scale for part in self.all_objectives() if isinstance(part, GuidanceLoss)]
        if not self.cfg.prior_preservation and max(scales, default=1) > PRESERVED_SCALE:
            self.logger.warning(
                "trainers.%d.guidance_loss_scale is %g beside %s, which can exaggerate the concept. Try 2 or 1.",
                self.index,
                max(scales),
                holder,
            )

    @property
    def is_regularisation(self) -> bool:
        return bool(self.cfg.prior_preservation)

    @classmethod
    def select_data(cls, config: Any, survey: Survey) -> Survey:
        if config.audio_loss_weight:
            return survey
        reason = "it is sound alone, and this trainer has no audio loss; give it to an audio_video trainer"
        skipped = dict.fromkeys(Skipped(i.file, reason) for i in (*survey.train, *survey.held_out) if not i.has_video)
        train, held_out = ([item for item in items if item.has_video] for items in (survey.train, survey.held_out))
        return Survey(train, held_out, [*survey.skipped, *skipped])

    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        """The schedulers and the VAEs load when they are first used."""

    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any]:
        self.test_dataset = self.load_dataset(held_out=True)
        return self.make_dataloader(self.load_dataset())

    def forward_step(self, batch: Any, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.apply_objectives(self.add_noise(batch))
        return self.compute_loss(noised, *self.predict(noised))

    def add_noise(self, sample: Sample, level: float | None = None) -> NoisedSample:
        is_still = sample.video.shape[1] == 1
        noise = self.cfg.still_noise if is_still and self.cfg.still_noise else self.cfg.noise
        return noise_sample(sample, self.shared_modules, noise, level, self.cfg.audio_loss_weight)

    def compute_loss(self, noised: NoisedSample, video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """The loss of `predict`'s two velocities: the video's mean error plus the weighted audio's.

        One mean over all elements would give the sound 0.4% of the weight.
        """
        terms = []
        for stream, prediction in ((noised.video, video), (noised.audio, audio)):
            if stream.weight:
                self.ext_logs[stream.name] = stream.error(prediction)
                terms.append(stream.weight * self.ext_logs[stream.name])
        return torch.stack(terms).sum()

    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Sampler:
        return shared_modules.sampler(transformer)

    def generate(
        self,
        pipeline: Sampler,
        prompt: str | Sample,
        guidance_scale: float = 1.0,
        conditions: Sequence[Source] = (),
        **kwargs: Any,
    ) -> Latents:
        """Sample latents from a prompt and its conditions, or from a sample's own. `kwargs` go to `denoise`."""
        shared = self.shared_modules
        if isinstance(prompt, Sample):
            text, blank, encoded = prompt.text, prompt.blank, prompt.conditions
        else:
            text, encoded = shared.text(prompt or BLANK, conditions), shared.conditions(conditions)
            blank = shared.text(BLANK, conditions) if guidance_scale != 1 else None
        return pipeline.denoise(text, guidance_scale=guidance_scale, blank=blank, conditions=encoded, **kwargs)

    def pipeline_forward(self, pipeline: Sampler, **kwargs: Any) -> Clip:
        return pipeline.decode(self.generate(pipeline, **kwargs))

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        scales, edit = kwargs.pop("guidance_scales", [1.0]), kwargs.pop("edit", None)
        titles, clips, notes = [], [], [str(source) for source in kwargs.get("conditions", ())]
        if edit:
            source = LatentDataset([edit.item], self.shared_modules.cache_keys)[0]
            titles.append(f"source {source.file}: {source.caption}")
            clips.append(pipeline.decode(Latents(source.video, source.audio)))
            notes.append(f"edited at strength {edit.strength:g}")
            kwargs |= start_of_edit(pipeline, edit, source, kwargs["seed"], kwargs["num_inference_steps"])
        for scale in scales:
            titles.append(
                ", ".join([f"seed {kwargs['seed']}", f"guidance {scale:g}", *notes]) + f": {kwargs['prompt']}"
            )
            clips.append(self.pipeline_forward(pipeline, guidance_scale=scale, **kwargs))
        return titles, clips


def start_of_edit(pipeline: Sampler, edit: Edit, source: Sample, seed: int, steps: int) -> dict[str, Any]:
    """The arguments with which `denoise` resamples the clip."""
    options: dict[str, Any] = {"strength": edit.strength, "passes": edit.passes, "conditions": source.conditions}
    clean = Latents(source.video, source.audio)
    start = pipeline.invert(clean, source.text, seed=seed, num_inference_steps=steps, **options)
    return {"start": start, "strength": edit.strength, "num_frames": edit.item.cut.num_frames}
