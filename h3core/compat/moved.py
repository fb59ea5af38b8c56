"""Keep a released module's import path working after the module has moved."""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "cli.tailoring": "cli.recipe_edits",
    "cli.tailoring.comfyui": "cli.recipe_edits.comfyui",
    "cli.tailoring.dataset": "cli.recipe_edits.dataset",
    "cli.tailoring.depth": "cli.recipe_edits.depth",
    "cli.tailoring.trigger": "cli.recipe_edits.trigger",
    "custom_modules.adapters": "custom_modules.lora.adapters",
    "custom_modules.comparison": "custom_modules.checks.comparison",
    "custom_modules.exactness": "custom_modules.checks.exactness",
    "custom_modules.memory.lora_layer": "custom_modules.lora.layer",
    "custom_modules.runner": "custom_modules.block_runner",
    "data.captions": "data.scan.captions",
    "data.columns": "data.cache.columns",
    "data.companions": "data.sources.matching_files",
    "data.entries": "data.sources.entries",
    "data.fastvideo": "data.sources.fastvideo",
    "data.folder": "data.sources.folder",
    "data.hub": "data.sources.hub",
    "data.keys": "data.cache.keys",
    "data.manifest": "data.sources.manifest",
    "data.preprocess": "data.encoders.fill",
    "data.preview": "data.scan.preview",
    "data.prompts": "data.scan.prompts",
    "data.shaping": "data.scan.shaping",
    "data.sources.companions": "data.sources.matching_files",
    "data.survey": "data.scan.survey",
    "data.text_encoder": "data.encoders.text",
    "data.vision": "data.encoders.vision",
    "engine.output.packing": "engine.output.plain_state",
    "engine.stages.class_clips": "engine.stages.base_clips",
    "engine.stages.companions": "engine.stages.measuring",
    "engine.stages.layout": "engine.stages.process_layout",
    "moved": "compat.moved",
    "reporting.best_step": "evaluation.best_step",
    "reporting.damage": "evaluation.damage",
    "reporting.report": "evaluation.report",
    "trainers.adapter_set": "engine.stages.adapter_set",
    "trainers.assembly": "engine.stages.loading",
    "trainers.checkpoints": "engine.output.checkpoints",
    "trainers.config": "engine.config",
    "trainers.contract": "trainers.components",
    "trainers.contract.batches": "engine.runner.batches",
    "trainers.contract.companions": "engine.stages.measuring",
    "trainers.contract.context": "trainers.context",
    "trainers.contract.needs": "trainers.components.needs",
    "trainers.contract.passes": "compat.trainer",
    "trainers.contract.plans": "engine.runner.plans",
    "trainers.contract.validation": "engine.runner.validation_samples",
    "trainers.export": "engine.output.export",
    "trainers.figures": "engine.step_metrics",
    "trainers.gallery": "reporting.gallery",
    "trainers.guards": "engine.guards",
    "trainers.health": "evaluation.health",
    "trainers.layout": "engine.stages.process_layout",
    "trainers.leak": "evaluation.leak",
    "trainers.likeness": "evaluation.likeness",
    "trainers.loop": "engine.loop",
    "trainers.model_card": "engine.output.model_card",
    "trainers.objectives": "compat.objectives",
    "trainers.optimization": "engine.optim.optimization",
    "trainers.output": "engine.output.folder",
    "trainers.parallel": "custom_modules.parallel.processes",
    "trainers.planning": "engine.planning",
    "trainers.planning.config": "engine.planning.config",
    "trainers.planning.demand": "engine.planning.demand",
    "trainers.planning.fake": "engine.planning.costs.fake",
    "trainers.planning.jobs": "engine.planning.jobs",
    "trainers.planning.meter": "engine.planning.costs.meter",
    "trainers.planning.planner": "engine.planning.planner",
    "trainers.planning.search": "engine.planning.search",
    "trainers.planning.sizes": "engine.planning.sizes",
    "trainers.planning.tracing": "engine.planning.costs.tracing",
    "trainers.preservation": "trainers.components.preservation",
    "trainers.preservation.builtin": "trainers.components.varied_prompts",
    "trainers.preservation.config": "trainers.components.preservation.config",
    "trainers.preservation.samples": "compat.preservation",
    "trainers.recorded": "engine.output.recorded",
    "trainers.run": "engine.run",
    "trainers.training": "engine.training",
    "trainers.validation": "engine.validation",
    "trainers.verification": "engine.verification",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers an import of an old path with the module at the new one, so that each class exists once."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "h3core" or name not in MOVED:
            return None
        return ModuleSpec(fullname, self, loader_state=f"h3core.{MOVED[name]}")

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def install() -> None:
    # First, or the usual finder would load a moved package's modules a second time under their old names.
    sys.meta_path.insert(0, MovedModules())
