"""Training methods as components, and all that you need to write one of your own.

Each built-in method is one module or folder here. `registry.py` is the only place that lists them.
"""

from h3core.data.conditions import Prompt
from h3core.data.order import spread
from h3core.data.scan.captions import BLANK
from h3core.data.triggers import trigger_pattern, with_class_words
from h3core.files import derive_seed
from h3core.geometry import optional_resolution
from h3core.given import Given, with_given
from h3core.sequence import Example, Prediction
from h3core.trainers.components.base import Component, Consult, Protection, check_other_prompts
from h3core.trainers.components.needs import BaseClip, StepNeeds, StoredSampling
from h3core.trainers.components.varied_prompts import VARIED_PROMPTS

__all__ = [
    "BLANK",
    "VARIED_PROMPTS",
    "BaseClip",
    "Component",
    "Consult",
    "Example",
    "Given",
    "Prediction",
    "Prompt",
    "Protection",
    "StepNeeds",
    "StoredSampling",
    "check_other_prompts",
    "derive_seed",
    "optional_resolution",
    "spread",
    "trigger_pattern",
    "with_class_words",
    "with_given",
]
