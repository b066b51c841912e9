"A user's own module, subclass or pretrained video model does what it would do in their own code."

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL_DETECTOR, encode, numbered
from torch import nn
from torch.testing import assert_close

from tcm.core.errors import InputError
from tcm.core.run import digest
from tcm.frontends.extractor import Extractor
from tcm.frontends.video_models import VideoModel
from tcm.inference.detector import Detector
from tcm.io.feature_files import FeatureSet
from tcm.mcmnet import MCMNet
from tcm.train.detector import detector_learner, train_detector
from tcm.train.loop import Callback
from tcm.train.muon import Muon
from tcm.viz.report import report

BRIEF = SMALL_DETECTOR | {"epochs": 2, "updates_per_epoch": 2}


class Interrupt(Callback):
    def before_epoch(self):
        if self.history:
            raise KeyboardInterrupt


def test_a_module_is_a_backbone_to_resume_to_start_from_and_to_load(tmp_path):
    (videos := tmp_path / "videos").mkdir()
    for name in range(2):
        encode(videos / f"{name}.mp4", (numbered(name + number) for number in range(150)))
    labels = pd.DataFrame({"video": [0, 1], "label": "a", "start": 1, "end": 4, "split": "train"})
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(2))
    before = digest(module.state_dict())
    settings = BRIEF | {"rate": 3, "crop": (0, 0, 48, 48), "backbone": module}
    with pytest.raises(KeyboardInterrupt):
        train_detector(videos, labels, tmp_path / "run", cbs=Interrupt(), **settings)
    resumed = train_detector(videos, labels, tmp_path / "run", resume=True, **settings)
    train_detector(videos, labels, tmp_path / "next", from_run=tmp_path / "run", backbone=module, **BRIEF)
    assert module.training and digest(module.state_dict()) == before

    features = Extractor.load(tmp_path / "next/extractor", module)(videos / "0.mp4")
    assert features.clock.rate == 3
    assert np.array_equal(features.values, FeatureSet.open(tmp_path / "run/features")["0"].values)
    detector = Detector.load(tmp_path / "run", extractor=module)
    assert detector.detect(videos / "0.mp4", threshold=0).equals(resumed.detect(videos / "0.mp4", threshold=0))
    assert report(tmp_path / "run", videos, tmp_path / "report.html", split="train", extractor=module) == []
    other_layers = nn.Sequential(*module[:3], nn.AdaptiveMaxPool2d(2))
    other_weights = copy.deepcopy(module)
    nn.init.zeros_(other_weights[0].bias)
    for other in (other_layers, other_weights):
        with pytest.raises(InputError, match="its layers or its weights differ"):
            Extractor.load(tmp_path / "run/extractor", other)


class Dropping(MCMNet):
    def __init__(self, *arguments, dropout: float = 0.1, **named):
        super().__init__(*arguments, **named)
        self.dropout = dropout
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, features, mask):
        return super().forward(self.gain * features, mask)


def test_a_name_that_two_parts_have_cannot_be_set(generated):
    with pytest.raises(InputError, match="dropout could be that of the model or of the augmentation"):
        detector_learner(generated / "features", generated / "labels.csv", rate=5, model=Dropping, dropout=0.25)


def test_a_learner_with_muon_is_saved_by_fastai_but_not_pickled(generated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = (generated / "features", generated / "labels.csv")
    learn = detector_learner(*inputs, rate=5, model=Dropping, validation=0, optimizer="muon", **BRIEF)
    learn.fit(1)
    assert learn.model.dropout == 0.1 and learn.model.gain != 1
    learn.save("saved")
    momenta = [state["momentum"].clone() for state in learn.opt.opt.state.values() if "momentum" in state]
    learn.fit(1)
    learn.load("saved")
    assert_close([state["momentum"] for state in learn.opt.opt.state.values() if "momentum" in state], momenta)
    with pytest.raises(NotImplementedError, match="save_run"):
        learn.export()


def test_muon_goes_on_from_its_state_dict():
    def update(weights, optimizer):
        sum(weight.sin().sum() for weight in weights).backward()
        optimizer.step()
        optimizer.zero_grad()

    weights = [torch.randn(shape, requires_grad=True) for shape in [(16, 20), (5,), ()]]
    optimizer = Muon(weights, 0.1)
    update(weights, optimizer)
    copies = copy.deepcopy(weights)
    resumed = Muon(copies, 0.1)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    update(weights, optimizer)
    update(copies, resumed)
    assert_close(copies, weights, atol=0, rtol=0)


TINY = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16}
CLASSIFIERS = [("timesformer", {"num_frames": 4})]
CLASSIFIERS += [("videomae", {"num_frames": 4, "use_mean_pooling": pooled}) for pooled in (True, False)]
CLASSIFIERS += [("vjepa2", {"crop_size": 32, "frames_per_clip": 4, "pred_num_hidden_layers": 1})]


@pytest.mark.slow
@pytest.mark.parametrize("kind, config", CLASSIFIERS)
def test_a_video_model_gives_what_its_classifier_reads(tmp_path, kind, config):
    library = pytest.importorskip("transformers")
    theirs = library.AutoModelForVideoClassification.from_config(library.AutoConfig.for_model(kind, **TINY, **config))
    for parameter in theirs.eval().parameters():
        nn.init.normal_(parameter, std=0.3)
    theirs.save_pretrained(tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
    Extractor.create(tmp_path / "model").save(tmp_path / "extractor")
    ours, clips = Extractor.load(tmp_path / "extractor").network, torch.randn(2, 4, 3, 32, 32)
    assert_close(theirs.classifier(ours.features(clips)), theirs(clips).logits)

    # A run from before `classifier` was an argument goes on averaging the tokens.
    if kind != "vjepa2":
        stored = VideoModel(**{name: ours.arguments[name] for name in ("config", "mean", "std")}).eval()
        stored.model.load_state_dict(theirs.base_model.state_dict())
        assert_close(stored.features(clips), theirs.base_model(clips).last_hidden_state.mean(dim=1))


@pytest.mark.slow
def test_statistics_that_are_nested_in_a_processor(tmp_path):
    library = pytest.importorskip("transformers")
    config = library.XCLIPConfig(vision_config=TINY | {"num_frames": 4}, text_config=TINY)
    library.XCLIPModel(config).save_pretrained(tmp_path)
    nested = {"image_processor": {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 1, 1]}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert VideoModel.pretrained(str(tmp_path)).mean == (0.1, 0.2, 0.3)
