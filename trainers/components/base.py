"""What a component is: one training method, with all that it declares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from h3core.config.schema import under
from h3core.data.scan.captions import MAX_CAPTION_CHARACTERS
from h3core.data.scan.survey import Survey
from h3core.data.triggers import PLACEHOLDER, words_in
from h3core.errors import ConfigError
from h3core.sampling import Latents
from h3core.sequence import Example, Prediction, Sample
from h3core.trainers.components.needs import StepNeeds

if TYPE_CHECKING:
    from h3core.trainers.basic import BasicTrainer

Stage = Literal["sample", "condition", "guidance", "target"]
MOST_PROMPTS = 1000


class Consult(Protocol):
    """The trainer's `consult` method, with which a component predicts without gradient."""

    @overload
    def __call__(
        self, noised: Example, *, blank: bool = False, base: bool = False, keyframes: bool = False
    ) -> Prediction: ...

    @overload
    def __call__(
        self, noised: Example, *, blank: bool = False, base: bool = False, keyframes: bool = False, wanted: bool
    ) -> Prediction | None: ...

    def __call__(
        self,
        noised: Example,
        *,
        blank: bool = False,
        base: bool = False,
        keyframes: bool = False,
        wanted: bool = True,
    ) -> Prediction | None: ...


#: A component, or a plain function with the signature of its `__call__`.
Objective = Callable[[Example, Consult], Example]


@dataclass(frozen=True, kw_only=True)
class Protection:
    """What training does against damage to the model. The health report's limits and advice depend on it.

    Attributes:
        guidance_scale: the guidance that predictions are trained to have built in.
        guidance_from_base: whether the blank prompt's prediction is the frozen base's.
        preserves: whether other prompts are trained toward the base's predictions.
        generates_clips: whether that is done on clips that the base generated.
        has_class_dataset: whether the data shows what the model should keep, and not the concept.
        has_base_target: whether every sample is trained toward the base's prediction.
        has_audio_anchor: whether sound that has no loss is trained toward the base's prediction.
        trains_sound: whether any sound has a loss.
    """

    guidance_scale: float = 1.0
    guidance_from_base: bool = False
    preserves: bool = False
    generates_clips: bool = False
    has_class_dataset: bool = False
    has_base_target: bool = False
    has_audio_anchor: bool = False
    trains_sound: bool = True


class Component:
    """One training method. It changes each example before the pass with gradient, and declares what that takes.

    Make a subclass a dataclass. Its fields are then its options, where a config lists it under `objectives`.
    """

    #: The config key that turned it on, for messages.
    key = "objectives"
    #: Listing it replaces a trainer's own components of these classes.
    replaces: tuple[type, ...] = ()
    #: When it runs, wherever it is listed: "sample", "condition", "guidance" or "target".
    stage: Stage = "target"
    #: For the stage "condition": whether it is also applied in validation's sampling, where nothing clean is known.
    in_sampling: bool | None = None
    #: False if it only prepares data, and so also works in a trainer that does not call `apply_objectives`.
    changes_examples = True
    #: Whether a prediction may serve it and another component that asks for the same one. Set it to False if it
    #: changes the model for its passes other than by `activate`, `carrying` and `frozen_base`, as with a hook.
    shares_predictions = True

    @property
    def needs(self) -> StepNeeds:
        """Its passes, prompts and clips. They may be estimates until `select_data` has run."""
        return StepNeeds()

    @property
    def protection(self) -> Protection:
        """What it does against damage. This is read before `setup` too."""
        return Protection()

    def check(self, config: Any) -> None:
        """Raise `ConfigError(option, problem)` if it does not fit the trainer's config. `load_config` calls it."""

    def setup(self, trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> None:
        """Keep what it needs of its trainer, or of the run's other trainers. No data has been read yet."""

    def select_data(self, survey: Survey) -> Survey:
        """Look at the items that will be trained, or change them, before they are encoded."""
        return survey

    def start(self, clips: Sequence[Latents]) -> None:
        """Get ready for the first step. `clips` are those of `needs.clips`, each read from the cache when asked for."""

    def swap(self, sample: Sample, number: int) -> Sample:
        """Make the sample that replaces this one. `number` counts the earlier swaps, also across a resume.

        The run calls it for `needs.swapped_share` of the samples, and marks the result as `swapped`. Only components
        of the stage "sample" change the example of such a sample.
        """
        raise NotImplementedError(f"{type(self).__name__} declares a swapped_share, and so must define `swap`.")

    def __call__(self, noised: Example, consult: Consult) -> Example:
        """Return the example with other inputs, targets or weights. `consult` predicts without gradient."""
        return noised


def needs_of(objective: Objective) -> StepNeeds:
    """Read what an objective declares. One that declares nothing is taken to make one pass without gradient."""
    needs: StepNeeds = getattr(objective, "needs", StepNeeds(no_grad_passes=1))
    return needs


def name_of(objective: Objective) -> str:
    return getattr(objective, "__name__", type(objective).__name__)


def only_components(objectives: Iterable[Objective]) -> list[Component]:
    """Leave out the plain functions, which have no hooks."""
    return [objective for objective in objectives if isinstance(objective, Component)]


def protection_of(objectives: Iterable[Objective]) -> Protection:
    """Combine what the components declare. Where two differ from a default, the later one counts."""
    usual = vars(Protection())
    declared = (pair for component in only_components(objectives) for pair in vars(component.protection).items())
    return Protection(**{name: value for name, value in declared if value != usual[name]})


def check_other_prompts(prompts: Sequence[str] | str, trigger: Sequence[str] | str | None) -> None:
    """Refuse a prompt, or a list of them, that cannot stand for what lies outside the concept."""
    words = [trigger] if trigger and isinstance(trigger, str) else trigger or []
    if not isinstance(prompts, str):
        if len(prompts) > MOST_PROMPTS:
            raise ConfigError("", f"has {len(prompts):,} prompts, over the limit of {MOST_PROMPTS:,}. Remove some.")
        for index, prompt in enumerate(prompts):
            with under(index):
                check_other_prompts(prompt, trigger)
    elif not prompts.strip():
        raise ConfigError("", "is empty. Write one, or remove it.")
    elif len(prompts) > MAX_CAPTION_CHARACTERS:
        raise ConfigError("", f"has {len(prompts):,} characters, over the limit of {MAX_CAPTION_CHARACTERS:,}.")
    elif PLACEHOLDER.search(prompts) or words_in(prompts, words):
        raise ConfigError("", "contains the trigger word, but must not show the concept. Take the word out.")
