"""Describe the public surface of whichever h3core is imported, as plain values."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re

from h3core.cli.main import build_parser
from h3core.config.schema import to_plain

# The methods that a subclass overrides. They are called by h3core, so even a new optional argument would break one.
HOOKS = {
    *("validate_trainer_config", "configure", "select_data", "prompts_to_encode", "init_shared_modules"),
    *("init_train_dataloader", "forward_step", "construct_pipeline", "pipeline_forward", "batched_validation_forward"),
    *("evaluate", "make_image_into_grid", "save_model", "next_train_step", "do_validation", "log_validation"),
    *("add_noise", "objectives", "predict", "compute_loss", "attend", "build"),
}


def find(path):
    """The object at "module:Name.attribute"."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in filter(None, names.split(".")):
        found = getattr(found, name)
    return found


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("h3core")


def parameters(function):
    """Each as "name", "name=default", "*name" or "**name". Those after a "*" are keyword-only."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in described):
            described.append("*")
        text = str(parameter.replace(annotation=parameter.empty))
        described.append(re.sub(r"=<.*", "=<object>", text))
    return described


def members(cls):
    """Its public methods with their parameters, and its other public attributes as None."""
    names = {name for base in cls.__mro__ if is_ours(base) for name in (*vars(base), *inspect.get_annotations(base))}
    described = {}
    for name in sorted(names):
        if not name.startswith("_") or name == "__call__":
            member = getattr(cls, name, None)
            described[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    return described


def describe(thing):
    if inspect.isfunction(thing):
        return {"parameters": parameters(thing)}
    if not (inspect.isclass(thing) and is_ours(thing)):
        return {}
    described = {
        "bases": [base.__name__ for base in thing.__mro__[1:]],
        "abstract": sorted(getattr(thing, "__abstractmethods__", ())),
        "members": members(thing),
    }
    if inspect.isfunction(thing.__init__) or inspect.isfunction(thing.__new__):
        described["parameters"] = parameters(thing)
    if dataclasses.is_dataclass(thing):
        described["defaults"] = defaults(thing)
    return described


def defaults(cls):
    """A config section's keys. A nested section stands under its own class."""
    described = {}
    for field in dataclasses.fields(cls):
        if "doc" in field.metadata:
            value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            if value is dataclasses.MISSING:
                value = "<required>"
            described[field.name] = "<section>" if dataclasses.is_dataclass(value) else to_plain(value)
    return json.loads(json.dumps(described))


def commands():
    """Each command's flags, and its positional arguments by their place."""
    (subparsers,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    described = {}
    for command, parser in subparsers.choices.items():
        positional = [action for action in parser._actions if not action.option_strings]
        actions = {str(place): action for place, action in enumerate(positional)}
        actions |= {flag: action for action in parser._actions for flag in action.option_strings}
        described[command] = {
            name: {
                "kind": type(action).__name__,
                "nargs": action.nargs,
                "default": action.default,
                "required": action.required and action.nargs != "*",
                "choices": action.choices and list(action.choices),
            }
            for name, action in actions.items()
        }
    return described
