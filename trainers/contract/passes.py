"""The steps of flow matching, for any trainer: noise a sample, apply the objectives, predict."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, overload

import torch

from h3core.custom_modules.parallel.collectives import largest
from h3core.data.dataset import Sample
from h3core.errors import TrainingError
from h3core.files import derive_seed
from h3core.packing import Text, condition_rows
from h3core.trainers.contract.context import TrainerState
from h3core.trainers.contract.stages import FIX, LATE_CHANGE, apply_in_stages, in_stages
from h3core.trainers.noise import NoiseConfig, noise_sample, pack_noised
from h3core.trainers.objectives import GuidanceLoss, NoisedSample, Objective, Prediction, preserved
from h3core.trainers.preservation.config import USUAL_WEIGHT
from h3core.weights.shards import write_tensors


class FlowPasses(TrainerState):
    """What a `forward_step` is usually made of."""

    _objectives_applied = False
    _objectives_repeated = False

    def add_noise(self, sample: Sample, level: float | None = None) -> NoisedSample:
        """Noise a sample's picture and sound as one inference step would find them.

        `level` is the base noise level in [0, 1]. The noise, and the level unless given, follow from `sample.seed`.
        """
        return noise_sample(sample, self.shared_modules, NoiseConfig(), level)

    def objectives(self) -> list[Objective]:
        """The objectives that this class brings. Within a stage, those under the config's `objectives` follow them."""
        return []

    @cached_property
    def listed_objectives(self) -> list[Objective]:
        """The objectives under the config's `objectives`, each built once."""
        return [spec.create() for spec in self.cfg.objectives]

    def all_objectives(self) -> list[Objective]:
        """The class's objectives and the config's, by stage. A listed one replaces the class's own of its type."""
        replaced = tuple(spec.target for spec in self.cfg.objectives if isinstance(spec.target, type))
        own = [objective for objective in self.objectives() if type(objective) not in replaced]
        return in_stages([*own, *self.listed_objectives])

    def apply_objectives(self, noised: NoisedSample) -> NoisedSample:
        """Let each objective change the sample's targets and weights. Call it before the pass with gradient.

        A `preserved` sample gets the frozen base's prediction as its target instead.
        """
        self._objectives_applied = True
        base = self.consult(noised, base=True, wanted=noised.sample.preserved) if self.cfg.preserved_share else None
        changed = noised
        if base is None or self.processes.in_lockstep:  # sharded processes must all make the same passes
            objectives = self.all_objectives()
            changed = apply_in_stages(objectives, self.listed_objectives, noised, self.consult, self._must_repeat)
        if base is None:
            return changed
        return preserved(noised, base, self.cfg.preservation_weight or USUAL_WEIGHT)

    def _must_repeat(self, inputs_changed: bool) -> bool:
        if inputs_changed and not self._objectives_repeated:
            self._objectives_repeated = True
            self.logger.warning("In trainer '%s', %s, so all objectives run twice. %s", self.name, LATE_CHANGE, FIX)
        return bool(largest([inputs_changed])[0]) if self.processes.in_lockstep else inputs_changed

    @property
    def built_in_guidance(self) -> float:
        """The guidance scale that predictions are trained to have built in. The health report takes it out."""
        scales = [objective.scale for objective in self.all_objectives() if isinstance(objective, GuidanceLoss)]
        return scales[-1] if scales else 1.0

    def pack(self, noised: NoisedSample, text: Text | None = None) -> dict[str, Any]:
        """The transformer's keyword arguments, for the sample's caption or for `text`."""
        device = self.transformer.proj_in.weight.device
        return pack_noised(noised, self.shared_modules.geometry.patch_size, device, text)

    def predict(self, noised: NoisedSample, text: Text | None = None) -> Prediction:
        """Run the transformer: the video and audio velocities, each (1, rows, channels), without the conditions."""
        inputs = self.pack(noised, text)
        video, audio = self.transformer(**inputs, return_dict=False)
        video, audio = video[:, -len(noised.video.rows) :], audio[:, -len(noised.audio.rows) :]
        if self.cfg.debug and text is None and torch.is_grad_enabled():
            tensors = {name: value for name, value in inputs.items() if name != "layout"}
            tensors |= {"video_prediction": video, "audio_prediction": audio}
            self.save_debug_info(tensors | {"video_target": noised.video.target, "audio_target": noised.audio.target})
        return video, audio

    @overload
    def consult(
        self, noised: NoisedSample, *, blank: bool = False, base: bool = False, keyframes: bool = False
    ) -> Prediction: ...

    @overload
    def consult(
        self, noised: NoisedSample, *, blank: bool = False, base: bool = False, keyframes: bool = False, wanted: bool
    ) -> Prediction | None: ...

    def consult(
        self,
        noised: NoisedSample,
        *,
        blank: bool = False,
        base: bool = False,
        keyframes: bool = False,
        wanted: bool = True,
    ) -> Prediction | None:
        """Predict without gradient, for the `blank` prompt or with the frozen `base`. None unless `wanted`.

        With `keyframes` the model is also shown the clip's first and last frames.
        Pass a condition as `wanted` instead of skipping the call: sharded processes must all make the same passes.
        """
        if not (wanted or self.processes.in_lockstep):
            return None
        if blank and noised.sample.blank is None:
            raise ValueError("The blank prompt was not encoded. Declare StepNeeds(blank=True), or `uses_blank`.")
        if keyframes:
            noised = self._with_keyframes(noised, blank)
        with torch.no_grad(), self.frozen_base() if base else nullcontext():
            prediction = self.predict(noised, noised.sample.blank if blank else None)
        return prediction if wanted else None

    def _with_keyframes(self, noised: NoisedSample, blank: bool) -> NoisedSample:
        keyframed = noised.sample.keyframed
        if keyframed is None or blank:
            raise ValueError("Keyframes are encoded only with a clip's caption, under StepNeeds(keyframes=True).")
        generator = torch.Generator().manual_seed(derive_seed(noised.sample.seed, "keyframes"))
        return noised._replace(
            sample=replace(noised.sample, text=keyframed.text, conditions=keyframed.conditions),
            condition_rows=condition_rows(keyframed.conditions, self.shared_modules.geometry.patch_size, generator),
        )

    def frozen_base(self) -> AbstractContextManager[None]:
        """A scope in which the transformer is the untrained one. Leave it before the pass with gradient."""
        if self.base is None:
            raise TrainingError(
                "a full fine-tune keeps no frozen base unless asked: declare StepNeeds(base=True), or `uses_base`"
            )
        return self.base()

    def save_debug_info(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """With `debug` on, write tensors of the sample in hand under the run's `debug/`."""
        if self.cfg.debug and self.processes.leads_sequence:
            path = self.output_dir / "debug" / self.name / f"step-{self.global_step}-sample-{self._current}.safetensors"
            write_tensors(path, {name: tensor.clone() for name, tensor in tensors.items()})
