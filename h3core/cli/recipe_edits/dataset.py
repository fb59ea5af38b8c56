"""Fit a recipe's trainers to what one dataset has: clips, stills or both, few or many, with or without captions."""

from __future__ import annotations

from pathlib import Path

from h3core.config.recipe import Recipe, Trainer
from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import MEDIA_SUFFIXES, walk
from h3core.data.sources.listing import ARCHIVE_SUFFIXES, is_still, list_contents
from h3core.errors import ConfigError
from h3core.geometry import FPS, LONGEST_CLIP, Geometry


def use_dataset(recipe: Recipe, dataset: str) -> list[str]:
    first = recipe.trainers[0]
    placeholder = first.data.get("dataset_name")
    dataset, notes = use_pairs(first, dataset) if first.data.get("guide_dir") else (dataset, [])
    first.data.set("dataset_name", dataset)
    entries = list_entries(dataset)
    clip = next((str(entry.path) for entry in entries if entry.path), dataset)
    first.validation.edit_prompts("edit", lambda _, own: clip if own == placeholder else own)
    if first.data.get("reference_dirs"):
        notes += use_references(first, dataset, entries)
    shares = [(first, entries)]
    for trainer in recipe.trainers[1:]:  # a recipe's second trainer is one of stills
        own = trainer.data.get("dataset_name")
        if not any(map(is_still, entries)) and Path(own).is_dir() and list_entries(own):
            notes.append(f"The trainer '{trainer.get('name')}' reads {own}, which is here too.")
        else:
            shares = share_out(recipe, trainer, dataset, entries, notes)
    for trainer, share in shares:
        notes += fit_to_count(trainer, share) + fit_to_cuts(trainer, share)
    return notes + caption_notes(recipe.trainers[0], entries)


def use_pairs(trainer: Trainer, dataset: str) -> tuple[str, list[str]]:
    """Find the guides of a recipe that needs some. Return the targets' dataset, and what the user should know."""
    folders = {path.name.lower(): path for path in Path(dataset).glob("*") if path.is_dir()}
    source, target = (folders.get(name) or folders.get(f"{name}s") for name in ("source", "target"))
    if source and target:
        trainer.data.set("guide_dir", str(source))
        return str(target), [f"The clips in {target} are the targets, and those in {source} are their guides."]
    if not any(entry.guides for entry in list_entries(dataset)):
        fix = "Put each clip into target/, and its guide, with the same name, into source/."
        raise ConfigError("", f"{dataset} has neither the folders source/ and target/, nor a column `guide`. {fix}")
    trainer.data.remove("guide_dir")
    trainer.data.set("guide_column", "guide", after="dataset_name")
    return dataset, []


def use_references(trainer: Trainer, dataset: str, entries: list[Entry]) -> list[str]:
    """Keep those of the recipe's folders of references that exist. A dataset that lists its own needs none."""
    named = trainer.data.get("reference_dirs")
    if any(entry.references for entry in entries) or is_table(dataset):
        trainer.data.remove("reference_dirs")
        return []
    if not (found := [folder for folder in named if Path(folder).is_dir()]):
        fix = f"Put each clip's reference, named like the clip, into {' or '.join(named)}, or list it in a manifest."
        raise ConfigError("", f"{dataset} has no column `references`, and this recipe needs some. {fix}")
    if found != named:
        trainer.data.put(["reference_dirs"], found, "each file is named like its clip")
    return [f"The references are read from {' and '.join(found)}."]


def is_table(dataset: str) -> bool:
    path = Path(dataset)
    only_tables = path.is_dir() and any(walk(path, ARCHIVE_SUFFIXES)) and not any(walk(path, MEDIA_SUFFIXES))
    return path.suffix == ".parquet" or only_tables


def list_entries(dataset: str) -> list[Entry]:
    """List the dataset's files. Tables of latents or of media give none, since they would take long to list."""
    if is_table(dataset):
        return []
    contents = list_contents(dataset, DataConfig(dataset_name=dataset), Geometry(), Cache(None))
    return [part for part in contents.parts if isinstance(part, Entry) and not part.problem]


def share_out(
    recipe: Recipe, of_stills: Trainer, dataset: str, entries: list[Entry], notes: list[str]
) -> list[tuple[Trainer, list[Entry]]]:
    """Give the clips to the first trainer and the stills to the second, and remove a trainer that gets nothing."""
    of_clips = recipe.trainers[0]
    stills = [entry for entry in entries if is_still(entry)]
    clips = [entry for entry in entries if not is_still(entry)]
    if not stills:
        recipe.trainers.remove(of_stills)
        notes.append(f"{dataset} has no stills, so the trainer '{of_stills.get('name')}' is left out.")
        return [(of_clips, clips)]
    of_stills.data.set("dataset_name", dataset)
    if not clips:
        recipe.trainers.remove(of_clips)
        take_over(of_stills, of_clips)
        notes.append(f"{dataset} has no clips, so the trainer '{of_clips.get('name')}' is left out.")
        return [(of_stills, stills)]
    for trainer, media, files in ((of_clips, "clips", clips), (of_stills, "stills", stills)):
        trainer.data.set("media", media, after="dataset_name")
        notes.append(f"The trainer '{trainer.get('name')}' gets the {media} in {dataset}: {len(files)}.")
    return [(of_clips, clips), (of_stills, stills)]


def take_over(of_stills: Trainer, of_clips: Trainer) -> None:
    """Make the stills trainer the only one: it runs at every step, holds files out, and validates with clips."""
    of_stills.remove("training_step_interval")
    of_stills.remove("loss_weight")
    for key in ("resolution", "num_frames"):
        of_stills.validation.entries[key] = f"{of_stills.validation.margin}{key}: {of_clips.data.get(key)}\n"
    of_stills.validation.entries |= of_clips.validation.entries
    for own, given in ((of_stills, of_clips), (of_stills.data, of_clips.data)):
        own.entries |= {key: text for key, text in given.entries.items() if key.startswith(("holdout_", "likeness_"))}


def fit_to_count(trainer: Trainer, entries: list[Entry]) -> list[str]:
    count = len({entry.file for entry in entries})
    fraction = trainer.data.get("holdout_fraction", 0)
    if fraction and count and fraction * count < 1:
        trainer.data.remove("holdout_fraction")
        trainer.validation.remove("held_out")
        problem = f"With fewer than {1 / fraction:.0f} files, none is held out"
        return [f"{problem}, so the report cannot show overfitting."]
    if trainer.get("trainer_name") == "overfit" and count > 1:
        trainer.set("file_name", entries[0].file, after="data")
        return [f"This recipe trains on one sample only, so file_name is set to {entries[0].file}."]
    return []


def fit_to_cuts(trainer: Trainer, entries: list[Entry]) -> list[str]:
    """Raise `num_frames` to the longest row with dialogue, such as `prepare` writes. Those must be trained whole."""
    spoken = [entry for entry in entries if any("<d>" in caption for caption in entry.captions)]
    seconds = [(entry.end - entry.start, entry.pad_sound) for entry in spoken if entry.end is not None]
    lengths = [Geometry().padded_length(own) if is_padded else round(own * FPS) for own, is_padded in seconds]
    longest, own = Geometry().longest_fit(max(lengths, default=0)), trainer.data.get("num_frames", 124)
    if not 1 < own < longest <= LONGEST_CLIP:
        return []
    line = f"num_frames: {longest}  # the longest row with dialogue\n"
    trainer.data.entries["num_frames"] = trainer.data.margin + line
    return [
        f"num_frames is {longest} instead of the recipe's {own}, so that no caption loses its words. "
        f"If that needs too much memory or time, run `h3core prepare` with --frames {own}."
    ]


def caption_notes(trainer: Trainer, entries: list[Entry]) -> list[str]:
    bare = [entry.file for entry in entries if not entry.captions and not entry.caption_file]
    if not bare:
        return []
    missing = f"{len(bare)} of {len(entries)} files have no .txt caption, such as {bare[0]}."
    if default := trainer.data.get("default_caption"):
        return [f"{missing} They get the config's default_caption, so make that say what your LoRA does: {default!r}"]
    if trigger := trainer.data.get("trigger_word"):
        return [f"{missing} Their caption will be only '{trigger}'."]
    if trainer.data.get("subjects"):
        return [f"{missing} Those in a subject's folder get its word as their caption. The others need one."]
    return [f"{missing} They cannot be trained until you write one, or set trigger_word (--trigger)."]
