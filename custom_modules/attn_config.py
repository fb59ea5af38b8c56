"""AttnConfig: which processors and adapters are active."""

from __future__ import annotations

import builtins
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from h3core.config.schema import REQUIRED, build, convert, find_class, parsed, setting, to_plain, typed_options, under
from h3core.custom_modules.processors.attention import AttentionProcessor, DenseAttention
from h3core.custom_modules.processors.base import Processor
from h3core.custom_modules.processors.frames import FrameAttention
from h3core.custom_modules.processors.mlp import ChunkedMLP, MLPProcessor, PlainMLP
from h3core.custom_modules.processors.routing import RandomRouting, RoutingProcessor
from h3core.errors import ConfigError
from h3core.files import digest

P = TypeVar("P", bound=type[Processor])
BASES: dict[str, type[Processor]] = {"attention": AttentionProcessor, "mlp": MLPProcessor, "routing": RoutingProcessor}
REGISTERED: dict[str, dict[str, type[Processor]]] = {
    "attention": {"dense": DenseAttention, "frames": FrameAttention},
    "mlp": {"plain": PlainMLP, "chunked": ChunkedMLP},
    "routing": {"random": RandomRouting},
}


def register_processor(name: str) -> Callable[[P], P]:
    """Return a class decorator that makes `type: <name>` select a processor, once its module is imported."""

    def register(cls: P) -> P:
        kinds = [kind for kind, base in BASES.items() if issubclass(cls, base)]
        if not kinds:
            raise TypeError(f"{cls.__name__} must subclass AttentionProcessor, MLPProcessor or RoutingProcessor.")
        known = REGISTERED[kinds[0]].get(name, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The name {name!r} is taken by {known.__name__}. Choose another.")
        REGISTERED[kinds[0]][name] = cls
        return cls

    return register


@dataclass(frozen=True)
class ProcessorSpec:
    """A processor's name or import path, with its options. Trainers with equal specs share its weights."""

    kind: str
    type: str
    options_json: str = "{}"  # as text, to be hashable

    @classmethod
    def read(cls, kind: str, value: Any) -> ProcessorSpec:
        """Check and read a processor of this kind, given as "chunked" or {"type": "chunked", "chunk_size": 512}."""
        if isinstance(value, ProcessorSpec):
            return value
        options = convert(dict, {"type": value} if isinstance(parsed(value), str) else value)
        default = next(iter(REGISTERED[kind]))
        with under("type"):
            name = convert(str, options.pop("type", default))
            processor = find_class(name, REGISTERED[kind], BASES[kind])
        spec = cls(kind, name, json.dumps(to_plain(typed_options(processor, options)), sort_keys=True))
        spec.create()  # the constructor checks the values
        return spec

    @property
    def options(self) -> dict[str, Any]:
        """The options, as plain values."""
        return json.loads(self.options_json)

    @cached_property
    def key(self) -> str:
        """Its name in a block's `processors`, and so in `extra_weights.safetensors`."""
        return f"{self.kind}_{re.split('[.:]', self.type)[-1]}_{digest(self.options_json)[:6]}"

    @property
    def qualified_key(self) -> str:
        """Its name in a block where another module's class of the same name came first, and has `key`."""
        return f"{self.key}_{digest(self.type)[:6]}"

    def find_class(self) -> builtins.type[Processor]:
        """Import the processor's class."""
        return find_class(self.type, REGISTERED[self.kind], BASES[self.kind])

    def create(self) -> Processor:
        """Make a new instance, not yet built."""
        cls = self.find_class()
        return cls(**typed_options(cls, self.options))

    def to_plain(self) -> dict[str, Any]:
        """The mapping that `read` takes."""
        return {"type": self.type, **self.options}


class BlockSpecs(NamedTuple):
    """The processors of one block."""

    attention: ProcessorSpec
    mlp: ProcessorSpec


def read_routing(value: Any) -> ProcessorSpec | None:
    return None if parsed(value) == "none" else ProcessorSpec.read("routing", value)


def parse_blocks(value: Any) -> tuple[int, int] | None:
    """Read the first and the last block from 3, [0, 9] or "0-9"."""
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"\d+\s*-\s*\d+", value):
        value = [int(part) for part in value.split("-")]
    ends = to_plain(value) if isinstance(value, list | tuple) else [value, value]
    if len(ends) != 2 or not all(type(end) is int for end in ends) or not 0 <= ends[0] <= ends[1]:
        raise ConfigError("", f"expected [first, last], counted from 0 and both included, got {value!r}.")
    return ends[0], ends[1]


def check_blocks(blocks: tuple[int, int] | None, num_layers: int) -> None:
    if blocks and blocks[1] >= num_layers:
        raise ConfigError("blocks", f"{list(blocks)} reaches past the model's last block, which is {num_layers - 1}.")


def normalise(config: Any, name: str, read: Callable[[Any], Any]) -> None:
    """Let Python callers give a frozen config the same plain values as YAML."""
    if (value := getattr(config, name)) is not None:
        with under(name):
            object.__setattr__(config, name, read(value))


@dataclass(frozen=True)
class BlockOverride:
    """Other processors for a range of blocks."""

    blocks: Any = setting(REQUIRED, "The first and the last block of the range, counted from 0.", parse=parse_blocks)
    attention: Any = setting(None, "The attention processor of these blocks.")
    mlp: Any = setting(None, "The MLP processor of these blocks.")

    def __post_init__(self) -> None:
        if self.blocks is None:
            raise ConfigError("blocks", "is required. Give [first, last].")
        normalise(self, "blocks", parse_blocks)
        normalise(self, "attention", lambda value: ProcessorSpec.read("attention", value))
        normalise(self, "mlp", lambda value: ProcessorSpec.read("mlp", value))


class UnsetName(str):
    """Marks a processor's default name, so that it differs from the same name given by a user."""


@dataclass(frozen=True)
class AttnConfig:
    """Which processors and adapters are active. It is frozen, and takes the same plain values as YAML.

    `AttnConfig(mlp={"type": "chunked", "chunk_size": 512})` computes what the stock model does, in less memory.
    """

    attention: Any = setting(UnsetName("dense"), "The attention processor: a name, or `type` and its options.")
    mlp: Any = setting(UnsetName("plain"), "The MLP processor: a name, or `type` and its options.")
    overrides: Sequence[Any] = setting((), "Other processors for ranges of blocks. The last match wins.")
    adapters: Sequence[str] | None = setting(None, "The active adapters. In a run, null means the one under `lora`.")
    routing: Any = setting(None, "The routing processor, which lets rows skip blocks in training. Default: none.")

    def __post_init__(self) -> None:
        unset = [kind for kind in BlockSpecs._fields if isinstance(getattr(self, kind), UnsetName)]
        if len(unset) == 2 and self.adapters is not None and not self.overrides and self.routing is None:
            vars(self)["only_adapters"] = True  # no field, so that `replace` gives a whole config
        for kind in BlockSpecs._fields:
            with under(kind):
                given = {} if kind in unset else getattr(self, kind) or {}
                object.__setattr__(self, kind, ProcessorSpec.read(kind, given))
        with under("overrides"):
            object.__setattr__(self, "overrides", convert(tuple[BlockOverride, ...], self.overrides or ()))
        normalise(self, "adapters", lambda value: tuple(dict.fromkeys(convert(list[str], value))))
        normalise(self, "routing", read_routing)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> AttnConfig:
        """Check and read the plain values that `to_dict` gives."""
        return build(cls, values)

    def to_dict(self) -> dict[str, Any]:
        """Its plain values, as exports record them. `routing` is there only if it is set."""
        values: dict[str, Any] = to_plain(self)
        if self.routing is None:
            del values["routing"]
        return values

    def for_block(self, index: int) -> BlockSpecs:
        """The attention and MLP processors of a block, after the overrides."""
        attention, mlp = self.attention, self.mlp
        for override in self.overrides:
            first, last = override.blocks
            if first <= index <= last:
                attention, mlp = override.attention or attention, override.mlp or mlp
        return BlockSpecs(attention, mlp)

    def specs(self) -> Iterator[ProcessorSpec]:
        """Every processor that it names."""
        for part in (self, *self.overrides):
            yield from filter(None, (part.attention, part.mlp))
        if self.routing:
            yield self.routing

    @cached_property
    def routed_blocks(self) -> range:
        """The blocks that `routing` lets rows skip."""
        if self.routing is None:
            return range(0)
        first, last = self.routing.create().blocks
        return range(first, last + 1)

    def check_against(self, num_layers: int) -> None:
        """Refuse blocks that the model lacks, and processors that need whole frames where rows are routed past."""
        for number, override in enumerate(self.overrides):
            with under(f"overrides.{number}"):
                check_blocks(override.blocks, num_layers)
        if self.routing:
            with under("routing"):
                check_blocks((self.routed_blocks[0], self.routed_blocks[-1]), num_layers)
        for index in self.routed_blocks:
            for spec in self.for_block(index):
                if spec.find_class().needs_frames:
                    raise ConfigError(
                        "routing",
                        f"{self.routing.type} skips rows in block {index}, but the {spec.kind} processor {spec.type} "
                        "needs whole frames there. Use them in different blocks, or remove one.",
                    )


def names_only_adapters(config: AttnConfig) -> bool:
    """Whether it was given `adapters` and nothing else."""
    return "only_adapters" in vars(config)
