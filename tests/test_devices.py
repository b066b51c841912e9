"`--device`, and the models on GPUs that are not here: fake tensors have a device and a shape, and refuse to be mixed."

import pytest
import torch
from helpers import SMALL_DETECTOR
from torch._subclasses import FakeTensorMode

from tcm import norm_location
from tcm.core import devices
from tcm.core.errors import InputError
from tcm.dmtnet import DMTNet, normalise
from tcm.encoder import Encoder, JoinedNet
from tcm.frontends.clip_defaults import TINY
from tcm.inference.detector import Detector
from tcm.losses import DetectionLoss
from tcm.mcmnet import MCMNet
from tcm.train.detector import detector_learner
from tcm.train.muon import Muon


def joined_loss(model, device):
    mask, segments = torch.ones(2, 12, dtype=torch.bool, device=device), torch.ones(2, 1, 3, device=device)
    return DetectionLoss()(model(torch.zeros(2, 12, 5, 32, 32, dtype=torch.uint8, device=device), mask), segments, mask)


def clip_loss(model, device):
    return model(normalise(torch.zeros(2, 8, 3, 32, 32, dtype=torch.uint8, device=device), model.mean, model.std)).sum()


MODELS = {
    "joined": (lambda: JoinedNet(Encoder(32), MCMNet(96, 3)), joined_loss),
    "DMTNet": (lambda: DMTNet(3, **TINY), clip_loss),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_update_keeps_to_its_device(name, monkeypatch):
    # `meta` stands in for any GPU. The mode adds what it lacks: an error if a tensor was left on the CPU.
    (build, loss), device, real_plan = MODELS[name], torch.device("meta"), norm_location._plan
    plan, model = real_plan(12, 128, 4, 8, 1.0, device), build().to(device)
    monkeypatch.setattr(norm_location, "_plan", lambda *_: plan)  # which needs real values to be made
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # `meta` has no autocast to ask about
    assert {tensor.device for tensor in (plan[0], *plan[1][0], *plan[1][1])} == {device}
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        with pytest.raises(RuntimeError, match="device"):
            torch.ones(2, 2, device=device) @ torch.ones(2, 2)
        model._apply(mode.from_tensor)
        loss(model, device).backward()
        assert all(parameter.grad.device == device for parameter in model.parameters())
        Muon(model.parameters(), 0.01).step()


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:99", "mps:7"])
def test_a_device_that_is_not_here(tcm, run, generated, tmp_path, name):
    features, out = generated / "features", tmp_path / "out"
    for words in (
        ["train", features, generated / "labels.csv", "--out", out],
        ["train-clips", features, "--out", out],
        ["detect", run, features, "--out", out],
        ["evaluate", run, features],
        ["extract", features, "--out", out],
        ["report", run, features, "--out", out],
        ["classify", run, features, "--out", out],
    ):
        assert "--device" in tcm(*words, "--device", name, fails=True).err
    assert not out.exists()


def test_the_choice_reaches_the_model_and_then_ends(run, generated, monkeypatch):
    with pytest.raises(InputError, match="--device"):
        Detector.load(run, device="gpu")
    usual, find = devices.best_device(), devices.find_device
    monkeypatch.setattr(devices, "find_device", lambda name: torch.device(name) if name == "meta" else find(name))
    learn = detector_learner(generated / "features", generated / "labels.csv", 5, device="meta", **SMALL_DETECTOR)
    assert learn.dls.device.type == "meta" and next(learn.model.parameters()).is_meta
    assert next(Detector.load(run, device="meta").model.parameters()).is_meta
    assert devices.best_device() == usual
