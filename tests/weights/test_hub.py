"""Weights on the hub: what is said before a download, what is fetched, and what serves offline."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from h3core import ConfigError, load_config, sample, train
from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.engine.base_model import list_downloads, open_base, open_transformer, peek_transformer
from h3core.engine.output import commits as recorded_commits
from h3core.weights import remote
from h3core.weights.commits import using_commits
from h3core.weights.hub import OutOfReach, locate
from h3core.weights.shards import read_tensors, write_shards
from tests.weights.mock_hub import MockHub
from tests.weights.support import EXAMPLES, component, example


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with using_commits():
        yield MockHub(tmp_path / "hub-cache", monkeypatch)
    huggingface_hub.close_session()


def test_a_run_fetches_what_it_said_at_its_revision_and_that_serves_offline(hub, checkpoint, make_config, tmp_path):
    folder = hub.repos["org/h3", "v1"] = shutil.copytree(checkpoint, tmp_path / "remote")  # there is no main branch
    encoder = folder / "text_encoder"
    tensors, _ = read_tensors(encoder / "model.safetensors")
    (encoder / "model.safetensors").unlink()
    (folder / "audio_scheduler" / "scheduler_config.json").unlink()  # which may be absent
    late = sorted(tensors, key=lambda name: "layers.50." in name or "visual" in name)
    write_shards(encoder, {name: tensors[name] for name in late}, stem="model", max_bytes=120_000)
    trainer = {"max_train_samples": 1, "validation_prompts": ["red"], "validation_num_inference_steps": 2}
    values = make_config(trainer, pretrained_model_name_or_path="org/h3", revision="v1", max_train_steps=1)
    config = load_config(values)

    said = list_downloads(config, open_base(config))
    assert [item.component for item in said.items] == ["transformer", "text_encoder", "vae", "audio_vae"]
    assert (hub.downloaded, said.unknown, said.folder) == ({}, False, tmp_path / "hub-cache")
    online = train(config)
    assert said.total_bytes == sum(hub.downloaded.values())
    assert 1 < sum("text_encoder" in name for name in hub.downloaded) < len(list(encoder.glob("model-*")))
    assert not list_downloads(config, open_base(config))

    hub.go_offline()
    assert not list_downloads(config, open_base(config))
    offline = train(values | {"cache_dir": tmp_path / "new-cache", "output_dir": tmp_path / "offline"})
    torch.testing.assert_close(load_file(offline.loras["default"]), load_file(online.loras["default"]), rtol=0, atol=0)


def test_each_revision_keeps_its_own_fingerprint_offline(hub, checkpoint, make_config, tmp_path):
    hub.repos["org/h3", "main"] = checkpoint
    hub.repos["org/h3", "v2"] = shutil.copytree(checkpoint, tmp_path / "v2")
    (tmp_path / "v2" / "vae" / "diffusion_pytorch_model.safetensors").write_bytes(b"other weights")

    def fingerprint(revision):
        config = load_config(make_config(pretrained_model_name_or_path="org/h3", revision=revision))
        return Keys(open_base(config, dimensions_only=True), Cache(None)).fingerprint("vae")

    online = [fingerprint(None), fingerprint("v2")]
    assert online[0] != online[1]
    with pytest.raises(ConfigError, match=r"^revision: org/h3 has no branch"):
        fingerprint("v3")
    with pytest.raises(ConfigError, match=r"^revision: is for a hub id"):
        open_base(load_config(make_config(revision="v2")))
    hub.go_offline()
    assert [fingerprint(None), fingerprint("v2")] == online


@pytest.mark.parametrize("name", ["model_pruned_int8_convrot.safetensors", "diffusers", "FL2VA/transformer"])
def test_a_transformer_on_the_hub_is_known_before_it_is_downloaded(hub, config, name, tmp_path, monkeypatch):
    folder = hub.repos["comfy/files", "main"] = shutil.copytree(
        EXAMPLES, tmp_path / "remote", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    write_shards(folder / "FL2VA/transformer", load_file(example("model_interleaved")), stem="model", max_bytes=400_000)
    monkeypatch.setattr(remote, "BLOCK_BYTES", 4096)
    run = load_config(config(transformer_path=f"comfy/files/{name}"))
    model = open_base(run)
    peeked, said = peek_transformer(run, model), list_downloads(run, model)
    assert hub.downloaded == {}
    assert 0 < hub.ranged_bytes < said.total_bytes / 5
    real = open_transformer(run, model)
    assert said.total_bytes == sum(hub.downloaded.values())
    hub.go_offline()
    for source in (peeked, peek_transformer(run, model)):
        assert (source.config, source.codings) == (real.config, real.codings)
        assert str(source.meta_tensors) == str(real.meta_tensors)
        torch.testing.assert_close(source.time_table, real.time_table, rtol=0, atol=0)
    assert peeked.config["num_layers"] > 0


def test_comfyuis_files_on_the_hub(hub, make_config):
    hub.repos["comfy/files", "main"] = component("inputs").parent
    name = "comfy/files/video_vae_fp16.safetensors"

    def base(**keys):
        return open_base(load_config(make_config(pretrained_model_name_or_path="mini", **keys)))

    with pytest.raises(ConfigError, match="it is H3's video VAE"):
        base(audio_vae_path=name)
    there, here = base(vae_path=name), base(vae_path=component("video_vae_fp16"))
    assert Keys(there, Cache(None)).fingerprint("vae") == Keys(here, Cache(None)).fingerprint("vae")
    assert (hub.downloaded, there.has_local_weights("vae"), here.has_local_weights("vae")) == ({}, False, True)
    assert there.single_file("vae").read_bytes() == component("video_vae_fp16").read_bytes()
    hub.go_offline()
    assert base(vae_path=name).has_local_weights("vae")


def test_without_the_hub_the_released_model_has_its_known_sizes(hub, make_config):
    hub.go_offline()
    config = load_config(make_config(pretrained_model_name_or_path="MiniMaxAI/MiniMax-H3"))
    model = open_base(config, dimensions_only=True)
    downloads = list_downloads(config, model)
    assert downloads.unknown
    assert 115 < downloads.total_bytes / 2**30 < 125
    assert "transformer from MiniMaxAI/MiniMax-H3: about 62.0 GiB" in str(downloads)
    assert len(list_downloads(config, model, encoders=False, vaes=False).items) == 1


def changed_copy(folder, copy, file):
    shutil.copytree(folder, copy)
    if file.endswith(".safetensors"):
        save_file({name: 2 * tensor for name, tensor in load_file(folder / file).items()}, copy / file)
    else:
        (copy / file).write_text("A new model card.")
    return copy


def commits_of(result):
    return json.loads((result.output_dir / ".h3core").read_text())["hub_commits"]


@pytest.mark.parametrize("has_links", [True, False], ids=["with links", "as on Windows"])
def test_a_commit_that_leaves_the_weights_alone_costs_no_download(
    hub, checkpoint, make_config, tmp_path, monkeypatch, has_links
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", not has_links)
    first = hub.commit("org/h3", checkpoint)
    values = make_config({"max_train_samples": 1}, pretrained_model_name_or_path="org/h3", max_train_steps=1)
    assert commits_of(train(values)) == {"org/h3@main": first}
    assert hub.branch_lookups == 1

    second = hub.commit("org/h3", changed_copy(checkpoint, tmp_path / "second", "README.md"))
    hub.downloaded.clear()
    huggingface_hub.hf_hub_download("org/h3", "README.md")  # another program moves the cache's own `main`
    assert commits_of(train(values | {"output_dir": tmp_path / "online"})) == {"org/h3@main": second}
    assert hub.downloaded == {}
    hub.go_offline()
    offline = train(values | {"output_dir": tmp_path / "offline", "cache_dir": tmp_path / "new-cache"})
    assert commits_of(offline) == {"org/h3@main": second}


def test_a_run_keeps_its_commit_when_the_weights_change_and_a_new_run_takes_the_new_ones(
    hub, checkpoint, make_config, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", True)
    first = hub.commit("org/h3", checkpoint)
    shard = next((checkpoint / "transformer").glob("*.safetensors")).relative_to(checkpoint).as_posix()
    changed = changed_copy(checkpoint, tmp_path / "second", shard)
    values = make_config({"max_train_samples": 1}, pretrained_model_name_or_path="org/h3", max_train_steps=1)
    folder = train(values).output_dir
    second = hub.commit("org/h3", changed)
    hub.downloaded.clear()

    def offline_commit():
        with monkeypatch.context() as patch, using_commits():
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            return open_base(load_config(values)).commit

    with using_commits():  # a command that fetches only a little must not hide the old weights from an offline run
        assert open_base(load_config(values)).folder("tokenizer").parent.name == second
    assert offline_commit() == first
    (folder / ".h3core").unlink()  # as in many copies of a run
    assert commits_of(train(values | {"max_train_steps": 2})) == {"org/h3@main": first}
    assert sample(folder, ["trainers.0.validation_num_frames=5"], prompts=["red"])
    assert f"org/h3/{shard}" not in hub.downloaded

    hub.downloaded.clear()
    assert commits_of(train(values | {"output_dir": tmp_path / "new"})) == {"org/h3@main": second}
    assert list(hub.downloaded) == [f"org/h3/{shard}"]
    assert f"a new run will use its new {shard}" in caplog.text
    train(values | {"max_train_steps": 3})  # the old run once more
    assert offline_commit() == second


def test_processes_that_found_different_commits_do_not_train(monkeypatch):
    monkeypatch.setattr(recorded_commits, "gather", lambda _: [{"a/b@main": "1", "a/c@main": "3"}, {"a/b@main": "2"}])
    with pytest.raises(ConfigError, match=r"different commits of a/b@main on the hub: 1, 2\."):
        recorded_commits.check_same_commits(SimpleNamespace(count=2))


def test_a_named_file_is_fetched_again_only_when_it_has_changed(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", True)

    def publish(**contents):
        folder = tmp_path / f"commit-{len(hub.history)}"
        folder.mkdir()
        for name, text in contents.items():
            (folder / f"{name}.safetensors").write_text(text)
        hub.commit("me/loras", folder)
        hub.downloaded.clear()

    def read(name):
        with using_commits():
            return locate(f"me/loras/{name}.safetensors").read_text()

    publish(a="one")
    assert read("a") == "one"
    publish(a="one", b="new")
    assert (read("b"), read("a"), list(hub.downloaded)) == ("new", "one", ["me/loras/b.safetensors"])
    publish(a="two", b="new")
    assert (read("a"), read("b"), list(hub.downloaded)) == ("two", "new", ["me/loras/a.safetensors"])
    hub.go_offline()
    assert (read("a"), read("b")) == ("two", "new")


def test_a_gated_repository_says_where_to_ask_for_access(hub, checkpoint, make_config):
    hub.commit("org/h3", checkpoint)
    hub.gated = True
    shard = "org/h3/vae/diffusion_pytorch_model.safetensors"
    with pytest.raises(ConfigError, match="Visit the page to ask for access"):
        open_base(load_config(make_config(pretrained_model_name_or_path="org/h3")))
    for read in (locate, remote.peek):
        with pytest.raises(OutOfReach, match="Visit the page to ask for access"):
            read(shard)
