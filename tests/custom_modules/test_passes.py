"""What processors know and report, what a pass remembers, and what a recomputation may leave out."""

import sys
import types

import peft
import pytest
import torch
from diffusers import MiniMaxH3Scheduler

from h3core import ConfigError, mini
from h3core.custom_modules import AttnConfig, ChunkedMLP, ConfigurableH3Transformer, DenseAttention, PlainMLP
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.geometry import Geometry
from h3core.packing import Text
from h3core.sampling import Latents, Sampler
from tests.custom_modules.test_transformer import CHUNKED, twins
from tests.support import TRANSFORMER, random_inputs, stock_only

HERE = "tests.custom_modules.test_passes"
INPUTS = random_inputs(dtype=torch.float64)
MLPS = pytest.mark.parametrize("mlp", ["plain", CHUNKED], ids=["plain", "chunked"])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


class Watching(DenseAttention):
    def build(self, config):
        self.seen, self.built_for = [], self.block_index

    def attend(self, query, key, value, layout):
        self.seen.append(self.current_pass)
        self.report("penalty", query.sin().sum())
        return super().attend(query, key, value, layout)


class Penalised(PlainMLP):
    def forward(self, ff, hidden_states, layout):
        self.kind = self.current_pass.kind
        output = ff(hidden_states)
        self.report("penalty", output.square().sum())
        self.report("rows", torch.tensor(output.shape[1]))
        return output


class PenalisedChunks(ChunkedMLP):
    forward = Penalised.forward


def test_a_processor_knows_its_block_its_times_and_its_pass():
    _, model = twins(lora=True)
    model.set_attn_config(AttnConfig(attention=f"{HERE}:Watching"))
    model.set_keep("inputs")
    with torch.no_grad():
        model(**INPUTS)
    model(**INPUTS).sample.sum().backward()
    watchers = [found.processor for found in model.installed_processors() if found.spec.kind == "attention"]
    assert [watcher.built_for for watcher in watchers] == [0, 1]
    assert [seen.kind for seen in watchers[1].seen] == ["no_gradient", "gradient", "recomputation"]
    for seen in watchers[1].seen:
        assert [seen.video_time, seen.audio_time, seen.noise_level] == pytest.approx([0.2, 0.55, 0.8])


@pytest.mark.parametrize("plan", [BlockPlan("all"), BlockPlan("inputs"), BlockPlan("attention", offload=True)], ids=str)
def test_reports_are_counted_once_and_have_gradients(plan):
    stock, model = twins(lora=True)
    terms = []
    for block in stock.transformer_blocks:
        block.ff.register_forward_hook(lambda _, __, output: terms.append(output.square().sum()))
    stock(**stock_only(INPUTS))
    expected = gradients(stock, sum(terms))

    model.block_plans = [plan] * 2
    for mlp in (f"{HERE}:Penalised", {"type": f"{HERE}:PenalisedChunks", "chunk_size": 8}):
        with model.activate(AttnConfig(mlp=mlp)), model.collect() as reports:
            model(**INPUTS)
            torch.testing.assert_close(gradients(model, sum(reports["penalty"])), expected)
            recomputed = plan.keep != "all" or isinstance(mlp, dict)
            assert model.installed_processors()[-1].processor.kind == ("recomputation" if recomputed else "gradient")
        assert sum(reports["rows"]) == 2 * 37


@MLPS
@pytest.mark.parametrize("keep", ["all", "attention"])
def test_a_pass_remembers_its_adapters_and_strengths(keep, mlp):
    stock, model = twins(lora=True)
    loss = sum(stock(**stock_only(INPUTS), attention_kwargs={"scale": s}).sample.sin().sum() for s in (1, -1, 0.5))
    expected = gradients(stock, loss)

    model.set_keep(keep)
    model.set_attn_config(AttnConfig(mlp=mlp))
    loss = model(**INPUTS, attention_kwargs={"scale": 0.5}).sample.sin().sum()
    with model.activate(strength={"default": -1}):
        loss += model(**INPUTS).sample.sin().sum()
        with model.activate(strength=1):
            loss += model(**INPUTS).sample.sin().sum()
    with model.activate(AttnConfig(adapters=[])):
        torch.testing.assert_close(gradients(model, loss), expected)
        assert model.transformer_blocks[0].attn.to_q.active_adapters == []
    assert model.transformer_blocks[0].attn.to_q.scaling == {"default": 5 / 3}


def test_a_strength_that_would_do_nothing_is_refused():
    _, model = twins(lora=True)
    for config, strength, problem in [(None, {"defualt": 2}, "'default'"), (AttnConfig(adapters=[]), 2, "no adapter")]:
        with pytest.raises(ConfigError, match=problem), model.activate(config, strength):
            pass
    assert model.transformer_blocks[0].attn.to_q.active_adapters == ["default"]


@MLPS
@pytest.mark.parametrize("path", ["", ".ff", ".ff.net.2", ".ff.net.2.base_layer"])
def test_a_loss_in_a_hook_has_stocks_gradients(path, mlp):
    def hooked(model, inputs):
        terms = []
        for index in range(2):
            module = model.get_submodule(f"transformer_blocks.{index}{path}")
            module.register_forward_hook(lambda _, __, output: terms.append(output.square().sum()))
        return gradients(model, model(**inputs).sample.sin().sum() + sum(terms))

    stock, model = twins(lora=True)
    model.set_keep("attention")
    model.set_attn_config(AttnConfig(mlp=mlp))
    torch.testing.assert_close(hooked(model, INPUTS), hooked(stock, stock_only(INPUTS)))


@MLPS
def test_ia3_on_the_down_projection_has_stocks_gradients(mlp):
    stock, model = twins()
    for side in (stock, model):
        side.add_adapter(peft.IA3Config(target_modules=["ff.net.2"], feedforward_modules=[]))
    model.set_keep("inputs")
    model.set_attn_config(AttnConfig(mlp=mlp))
    expected = gradients(stock, stock(**stock_only(INPUTS)).sample.sin().sum())
    assert all(grad.any() for grad in expected.values())
    torch.testing.assert_close(gradients(model, model(**INPUTS).sample.sin().sum()), expected)


def test_a_product_of_the_down_projections_shape_is_not_skipped():
    def result(keep):  # the adapter's first matrix has the shape of the down projection
        _, model = twins()
        model.add_adapter(peft.LoraConfig(r=128, target_modules=["ff.net.2"], init_lora_weights=False))
        model.set_keep(keep)
        return gradients(model, model(**INPUTS).sample.sin().sum())

    torch.testing.assert_close(result("inputs"), result("all"))


def test_classes_of_one_name_in_two_modules_stay_apart(monkeypatch):
    for name in ("first", "second"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[name].Attn = type("Attn", (DenseAttention,), {"__module__": name})
    _, model = twins()
    configs = [AttnConfig(attention=f"{name}:Attn") for name in ("first", "second")]
    for config in configs:
        model.install(config)
    first, second = (model.installed_processors(config)[0] for config in configs)
    assert [type(found.processor).__module__ for found in (first, second)] == ["first", "second"]
    assert first.name == f"transformer_blocks.0.processors.{configs[0].attention.key}"
    assert model.get_submodule(second.name) is second.processor


@pytest.mark.parametrize(("backend", "warnings"), [(None, 0), ("_native_math", 1)])
def test_keeping_attention_says_when_it_cannot(caplog, backend, warnings):
    _, model = twins(lora=True)
    model.set_attn_config(AttnConfig(attention={"backend": backend}))
    model.set_keep("attention")
    model(**INPUTS)
    assert sum("saves no time" in record.message for record in caplog.records) == warnings


def test_the_sampler_tells_processors_and_its_callback_of_each_step():
    model = ConfigurableH3Transformer(**TRANSFORMER)
    model.set_attn_config(AttnConfig(attention=f"{HERE}:Watching"))
    schedulers = (MiniMaxH3Scheduler.from_pretrained(mini.MINI_FOLDER / f"{name}scheduler") for name in ("", "audio_"))
    sampler, called = Sampler(model, *schedulers, Geometry(), decode=None), []
    text = Text(torch.randn(3, 40), torch.ones(3, dtype=torch.long))
    settings = {"seed": 0, "num_inference_steps": 5, "callback": lambda *arguments: called.append(arguments)}
    sizes = {"height": 32, "width": 64, "num_frames": 5}
    clean = sampler.denoise(text, **settings, **sizes)
    assert [step.index for step, _ in called] == [0, 1, 2, 3]
    torch.testing.assert_close(vars(called[-1][1]), vars(clean), rtol=0, atol=0)

    seen = model.installed_processors()[0].processor.seen
    seen.clear(), called.clear()
    start = sampler.invert(clean, text, strength=0.5, passes=2, **settings)
    sampler.denoise(text, start=start, strength=0.5, guidance_scale=2, blank=text, **settings, **sizes)
    assert [(step.phase[:3], step.index) for step, _ in called] == [("inv", 3), ("inv", 2), ("den", 2), ("den", 3)]
    assert [(one.step.iteration, one.step.blank) for one in seen] == [(0, 0), (1, 0)] * 2 + [(0, 0), (0, 1)] * 2
    assert {one.kind for one in seen} == {"sampling"}
    assert [float(one.video_time) for one in seen[:4]] == pytest.approx([float(one.video_time) for one in seen[:3:-1]])

    settings["callback"] = lambda step, latents: (
        Latents(latents.video.flip(0), latents.audio) if step.index == 3 else None
    )
    assert torch.equal(sampler.denoise(text, **settings, **sizes).video, clean.video.flip(0))


@pytest.mark.parametrize(("keep", "warnings"), [("inputs", 0), ("attention", 2)])
def test_a_compiled_block_whose_processor_reports_is_still_right(caplog, keep, warnings):
    def result(compiles):
        _, model = twins(lora=True)
        model.set_keep(keep)
        if compiles:
            model.compile_repeated_blocks(backend="eager")
        config = AttnConfig(attention={"type": f"{HERE}:Watching", "backend": "_native_math"}, mlp=CHUNKED)
        with model.activate(config, strength=-1), model.collect() as reports:
            loss = model(**INPUTS).sample.sin().sum() + sum(reports["penalty"])
        assert len(reports["penalty"]) == 2
        return gradients(model, loss)

    torch.compiler.reset()
    torch.testing.assert_close(result(compiles=True), result(compiles=False))
    assert sum("saves no time" in record.message for record in caplog.records) == warnings


@MLPS
@pytest.mark.parametrize("keep", ["inputs", "attention"])
@pytest.mark.parametrize("place", ["", "ff", "attn.to_q"])
def test_each_pass_keeps_its_own_side_input(mlp, keep, place, caplog):
    """A hook on a block may read an attribute. One within a block reads what the pass carries."""

    def gradients_under(keep):
        _, model = twins(lora=True)
        model.set_attn_config(AttnConfig(mlp=mlp))
        model.set_keep(keep)
        side, held = torch.ones((), dtype=torch.float64, requires_grad=True), {}

        def inject(module, args):
            return (args[0] + (side * (model.carried("control") if place else held["control"])).sin(), *args[1:])

        model.transformer_blocks[1].get_submodule(place).register_forward_pre_hook(inject)
        loss = 0
        for held["control"] in (0.3, -2.0):
            with model.carrying(control=held["control"]):
                loss += model(**INPUTS).sample.square().mean()
        return gradients(model, loss) | {"side": side.grad}

    torch.testing.assert_close(gradients_under(keep), gradients_under("all"))
    assert "may run again" not in caplog.text


def test_a_hook_within_a_block_is_warned_of_once_even_where_nothing_is_recomputed(caplog):
    _, model = twins(lora=True)
    for block in model.transformer_blocks:
        block.attn.to_q.register_forward_pre_hook(lambda *_: None)
    model(**INPUTS)
    assert caplog.text.count("may run again") == 1
    assert "transformer_blocks.0.attn.to_q" in caplog.text


def test_naming_only_adapters_leaves_the_processors_active():
    _, model = twins(lora=True)
    model.set_attn_config(own := AttnConfig(attention="frames", mlp=CHUNKED))
    with model.activate(AttnConfig(adapters=[])):
        assert (model.attn_config.for_block(0), model.attn_config.adapters) == (own.for_block(0), ())
    for stock_processors in (AttnConfig(), AttnConfig(attention="dense", adapters=[])):
        with model.activate(stock_processors):
            assert model.attn_config.for_block(0) == AttnConfig().for_block(0)
