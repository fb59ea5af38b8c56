"""`prompt_leak`: how far the model has moved on prompts without the concept."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from h3core.data.dataset import Sample
from h3core.data.triggers import words_in
from h3core.files import derive_seed, digest
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import VARIED_PROMPTS, spread

LEAK_PROMPTS = 4  # that are measured, unless they are the user's own `health_prompts`
LEVEL = 1.0  # pure noise, where every sampling starts and the training data plays no part


def leak_prompts(trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> list[str]:
    """Choose the prompts to measure. Preserved prompts always score well, so others come first."""
    cfg = trainer.cfg
    if cfg.health_samples == 0 or cfg.task == "ref2va" or not trainer.uses_blank or trainer.is_regularisation:
        return []
    if cfg.health_prompts:
        return list(cfg.health_prompts)
    words = [word for other in trainers for word in other.cfg.trigger_words()]
    validated = [request.text for request in trainer.requests if request.text.strip() and cfg.trigger_words()]
    swapping = [needs for other in trainers if (needs := other.total_step_needs()).swapped_share]
    preserved = [text for needs in swapping for text, _ in needs.all_prompts() if text.strip()]
    preserved += [item.captions[0] for other in trainers if other.is_regularisation for item in other.survey.train]
    prompts: list[str] = []
    for source in (validated, preserved or VARIED_PROMPTS):
        others = [text for text in source if text not in prompts and not words_in(text, words)]
        prompts += spread(list(dict.fromkeys(others)), LEAK_PROMPTS - len(prompts))
    return prompts


def leak_traces(
    trainer: BasicTrainer, sample: Sample, prompt: str, *, base: bool, with_gap: bool
) -> dict[str, torch.Tensor]:
    """The video prediction for a prompt at the sample's size, and if wanted its mean squared guidance gap."""
    probe = replace(trainer.shared_modules.with_prompt(sample, prompt), seed=derive_seed("leak", prompt))
    noised = trainer.add_noise(probe, LEVEL)
    video = trainer.consult(noised, base=base)[0].float()
    traces = {f"other/{digest(prompt)}": video.cpu()}
    if with_gap:
        blank = trainer.consult(noised, base=base, blank=True)[0].float()
        traces[f"other_gap/{digest(prompt)}"] = (video - blank).square().mean().cpu()
    return traces


def prompt_leak(now: Mapping[str, torch.Tensor], base: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """The distance from the base's predictions, as a share of how far those prompts move the base from the blank."""
    names = [name for name in now if name.startswith("other/") and name in base]
    moved = sum((now[name] - base[name]).square().mean().item() for name in names)
    gap = sum(base[name.replace("other/", "other_gap/")].item() for name in names)
    return {"prompt_leak": math.sqrt(moved / gap)} if gap else {}
