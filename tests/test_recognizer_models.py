"The recognizer and the extractors are the models that were asked for. No weights are downloaded."

import json
import platform
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import FIXTURES, encode, sets
from safetensors.torch import save_file
from torch.testing import assert_close

from tcm.bench.own_run import run_gflops
from tcm.core import devices
from tcm.core.errors import InputError
from tcm.core.migrations import migrate
from tcm.core.run import save_tensors
from tcm.dmt import DMT, FRAME_AVERAGING
from tcm.dmtnet import DMTNet, insert_dmt
from tcm.frontends import fused
from tcm.frontends.clip_defaults import TINY
from tcm.frontends.extractor import Extractor
from tcm.inference.export import export
from tcm.inference.recognizer import Recognizer
from tcm.train.recognizer import Tuning, freeze, train_recognizer
from tcm.viz.clips import plot_clip_cam

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SHALLOW = {"layers": [1, 1, 1, 1]}


@pytest.fixture(autouse=True)
def same_on_any_processor(monkeypatch):
    monkeypatch.setenv("TCM_FLOAT32", "1")


@pytest.fixture
def white(tmp_path):
    return encode(tmp_path / "white.mp4", np.full((8, 32, 32, 3), 255, np.uint8))


@pytest.mark.parametrize("backbone", ["resnet18", "resnext50_32x4d", "seresnet18", "resnetblur18"])
def test_every_block_gets_dmt(backbone):
    model = DMTNet(2, 4, backbone, False, backbone_arguments=SHALLOW)
    ran = []
    for module in model.modules():
        if isinstance(module, DMT):
            module.register_forward_hook(lambda module, *_: ran.append(module))
    model(torch.zeros(1, 4, 3, 32, 32))
    assert len(ran) == 4


@pytest.mark.parametrize("backbone", ["resnest14d", "res2net50_26w_4s", "skresnet18", "test_efficientnet"])
def test_a_backbone_with_no_place_for_dmt_is_refused(backbone, clips, tmp_path):
    with pytest.raises(ValueError, match="to hold DMT"):
        insert_dmt(timm.create_model(backbone), 8)
    with pytest.raises(InputError, match=f"{backbone} cannot be used"):
        train_recognizer(clips, tmp_path / "run", backbone=backbone, pretrained=False)


def test_exactly_which_parameters_freeze_stops():
    def stopped(**tuning):
        model = DMTNet(2, 4, "resnet18", False, backbone_arguments=SHALLOW)
        freeze(model, Tuning(**tuning))
        names = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        return {name.removeprefix("backbone.").rpartition(".")[0] for name in names}

    early = {"conv1", "bn1", "layer2.0.downsample.0", "layer2.0.downsample.1"}
    early |= {f"layer{stage}.0.{name}" for stage in (1, 2) for name in ("conv1", "bn1", "conv2", "bn2")}
    late_norms = {f"layer{stage}.0.{name}" for stage in (3, 4) for name in ("bn1", "bn2", "downsample.1")}
    assert stopped() == set()
    assert stopped(freeze=2) == early
    assert stopped(freeze=2, freeze_norms=True) == early | late_norms


def test_training_a_frozen_backbone_moves_all_of_dmt_and_nothing_else(clips, tmp_path):
    torch.manual_seed(0)
    before = DMTNet(6, **TINY).backbone.state_dict()
    settings = {"backbone": "tiny", "epochs": 1, "freeze": 4, "weight_decay": 0}
    after = train_recognizer(clips, tmp_path / "run", seed=0, **settings).model.backbone.cpu().state_dict()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if ".act1." in name} and any("running_mean" in name for name in moved)


def test_the_statistics_that_the_weights_declare_are_used_everywhere(clips, white, tmp_path, monkeypatch):
    seen, feature_maps = [], DMTNet.feature_maps

    def watched(model, frames):
        seen.append(frames.detach().abs().max().item())
        return feature_maps(model, frames)

    def largest_input(action):
        seen.clear()
        action()
        return max(seen)

    # These weights declare 0.5 and 0.5, which maps pixels to between -1 and 1. ImageNet's reach 2.6.
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "weights.safetensors")
    run, settings = tmp_path / "run", {"backbone": "test_resnet", "pretrained": weights, "epochs": 1}
    with monkeypatch.context() as patch:
        patch.setattr(DMTNet, "feature_maps", watched)
        assert 0.5 < largest_input(lambda: train_recognizer(clips, run, **settings)) <= 1
        Extractor.create(run).save(tmp_path / "extractor")
        for use in (
            lambda: Recognizer.load(run).classify(white),
            lambda: plot_clip_cam(Recognizer.load(run), white),
            lambda: Extractor.load(tmp_path / "extractor")(white),
        ):
            assert largest_input(use) == pytest.approx(1, abs=0.03)
    assert json.loads((run / "config.json").read_text())["model"]["std"] == [0.5] * 3


def test_onnx_states_the_statistics(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr("tcm.inference.export.write_onnx", lambda *arguments: written.append(arguments[-2]))
    export(FIXTURES / "recognizer-v1", tmp_path / "model.onnx")
    (notes,) = written
    assert tuple(tuple(json.loads(notes)["model"][name]) for name in ("mean", "std")) == IMAGENET


@pytest.mark.parametrize("backbone, really", [("test_resnet", {}), ("skresnet18", FRAME_AVERAGING)])
def test_a_version_1_run_opens_as_it_was_trained(tmp_path, white, backbone, really):
    "One was normalised as for ImageNet against its weights' word. The other asked for DMT and got none."
    run = shutil.copytree(FIXTURES / "recognizer-v1", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["model"] |= {"backbone": backbone, "backbone_arguments": {} if really else SHALLOW}
    (run / "config.json").write_text(json.dumps(config))
    model = DMTNet(**config["model"] | really, pretrained=False).eval()
    save_tensors(run / "model.safetensors", model.state_dict())
    frames = ((1 - torch.tensor(IMAGENET[0])) / torch.tensor(IMAGENET[1]))[:, None, None].expand(1, 4, 3, 32, 32)

    scores = Recognizer.load(run).score(white)
    np.testing.assert_allclose(scores, model(frames).softmax(1)[0].detach(), rtol=1e-3)
    assert run_gflops(run) > 0
    (extractor := Extractor.create(run)).save(tmp_path / "extractor")
    loaded = Extractor.load(tmp_path / "extractor")
    assert loaded.identity == extractor.identity
    np.testing.assert_allclose(loaded(white).values[0], model.features(frames)[0].detach(), atol=1e-3)


def test_the_migration_knows_which_resnets_never_held_dmt():
    for family, held in {"resnet": True, "resnest": False, "res2net": False, "sknet": False}.items():
        for backbone in timm.list_models(module=family):
            config = migrate({"kind": "recognizer", "model": {"backbone": backbone}, "view": {}})
            assert config["model"].get("use_attention", True) == held, backbone


def test_a_version_1_extractor_keeps_its_identity():
    made, stored = Extractor.create(FIXTURES / "recognizer-v1"), Extractor.load(FIXTURES / "detector-v1/extractor")
    assert made.identity == stored.identity == "e33b6873a12e6f0e"


@pytest.mark.parametrize(
    "name, value",
    [
        *[("size", 0), ("size", 10**6), ("n_frames", 0), ("n_frames", 10**9), ("span", -1), ("span", 10**30)],
        *[("freeze", -1), ("freeze", 5), ("gamma", 9), ("gamma", -1), ("n_kernels", -1), ("dropout", 1)],
        *[("backbone_share", -1), ("batch_size", 10**12), ("std", (0, 0, 0)), ("mean", (128, 128, 128))],
    ],
)
def test_a_setting_out_of_range_is_named_before_any_clip_is_read(tcm, tmp_path, name, value):
    said = tcm("train-clips", tmp_path, "--out", tmp_path / "run", *sets(**{name: value}), fails=True)
    assert f"The setting {name} cannot be" in said.err


@pytest.mark.parametrize(
    "settings", [{"gamma": 0.9}, {"n_frames": 1, "device_batch": 1}, {"backbone_arguments": {"in_chans": 1}}], ids=str
)
def test_settings_that_do_not_work_together(clips, tmp_path, settings):
    with pytest.raises(InputError, match="cannot be used with these settings"):
        train_recognizer(clips, tmp_path / "run", backbone="tiny", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="layers are fused only on x86")
def test_fused_layers_do_the_work_of_recognizers_and_extractors(white):
    run = FIXTURES / "recognizer-v1"
    ran = []
    for use in (Recognizer.load(run, device="cpu").score, Extractor.create(run, device="cpu")):
        ran.clear()
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: ran.append(type(module))):
            use(white)
        # Four blocks, each with two convolutions and a DMT. Three of them have a third convolution in the shortcut.
        assert ran.count(fused.FusedBlock) == ran.count(fused.FusedDMT) > 0 and DMT not in ran
        assert 4 * ran.count(fused.FusedConv) == 11 * ran.count(fused.FusedBlock)


def test_the_recognizer_imports_neither_fastai_nor_a_label_reader():
    code = "import sys, tcm.inference.recognizer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    heavy = {name for name in loaded if name.startswith(("fastai", "tcm.io.labels."))}
    assert "tcm.io.clips" in loaded and heavy <= {"tcm.io.labels.table"}  # the table's types, which read no file


@pytest.mark.parametrize("trouble", ["Arm", "missing", "wrong"])
def test_private_operators_give_way_to_the_plain_model(monkeypatch, trouble):
    forward = fused.FusedConv.forward
    monkeypatch.setattr(fused, "_operators_agree", fused._operators_agree.__wrapped__)  # with no cache
    if trouble == "Arm":
        monkeypatch.setattr("platform.machine", lambda: "aarch64")
    elif trouble == "missing":
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    else:
        monkeypatch.setattr(fused.FusedConv, "forward", lambda layer, x, shortcut=None: forward(layer, x))
    model, frames = DMTNet(3, **TINY).eval(), torch.randn(1, 8, 3, 32, 32)
    fast = fused.fuse(model, torch.device("cpu"))
    assert not any(isinstance(module, fused.FusedConv) for module in fast.modules())
    assert_close(fast(frames), model(frames))


@pytest.mark.parametrize("has_nccl, expected", [(True, "nccl"), (False, "gloo")])
def test_gpus_without_nccl_use_gloo(monkeypatch, has_nccl, expected):
    chosen = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(devices.distributed, "init_process_group", lambda backend, **_: chosen.append(backend))
    monkeypatch.setattr(devices.atexit, "register", lambda function: None)
    devices.process()
    assert chosen == [expected]


@pytest.mark.parametrize("name, size", [("test_resnet", 160), ("test_vit", 224), ("halonet26t", 256)])
def test_an_image_model_that_cannot_take_our_size_gets_its_own(monkeypatch, white, name, size):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda pretrained, **arguments: create(**arguments))
    extractor = Extractor.create(name)
    assert extractor.settings.size == size and np.isfinite(extractor(white).values).all()
