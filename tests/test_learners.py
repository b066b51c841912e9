"The learners are ordinary fastai learners, and what is in memory does as well as what is in files."

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL_DETECTOR

from tcm.core.errors import InputError
from tcm.inference.detector import Detector
from tcm.inference.evaluate import evaluate
from tcm.inference.recognizer import Recognizer
from tcm.mcmnet import MCMNet
from tcm.train.detector import detector_learner, train_detector
from tcm.train.loop import Callback
from tcm.train.recognizer import recognizer_learner, train_recognizer

BRIEF = SMALL_DETECTOR | {"updates_per_epoch": 3}


@pytest.fixture
def arrays(generated):
    return {path.stem: np.load(path) for path in sorted((generated / "features").glob("*.npy"))}


@pytest.fixture
def labels(generated):
    return pd.read_csv(generated / "labels.csv")


@pytest.fixture(params=["detector", "recognizer"])
def learn(request, arrays, labels, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "recognizer":
        return recognizer_learner(clips, backbone="tiny")
    return detector_learner(arrays, labels, rate=5, **BRIEF)


class Watch(Callback):
    "The first batch of each training and each validation."

    def __init__(self):
        self.seen = {True: [], False: []}

    def before_batch(self):
        if self.iter == 0:
            self.seen[self.training].append(self.xb[0].clone())


def test_training_batches_are_fresh_and_validation_batches_are_not(learn):
    watch = Watch()
    learn.fit(2, cbs=watch)
    learn.fit_one_cycle(1, cbs=watch)
    first, second, third = watch.seen[True]
    assert not torch.equal(first, second) and not torch.equal(first, third) and not torch.equal(second, third)
    assert all(torch.equal(batch, watch.seen[False][0]) for batch in watch.seen[False]) and len(watch.seen[False]) == 3
    assert [row["epoch"] for row in learn.history] == [1, 2, 3]
    assert list(learn.validate()) == pytest.approx(list(learn.history[-1].values())[2:])


def test_lr_find_leaves_no_trace(learn):
    before = {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}
    assert learn.lr_find(num_it=30, show_plot=False).valley > 0
    torch.testing.assert_close(learn.model.state_dict(), before, atol=0, rtol=0)
    assert learn.history == []


def test_save_run_stores_the_model_as_it_is_and_replaces_nothing(learn, tmp_path):
    learn.fit(1)
    learn.save_run(tmp_path / "run")
    stored = (Detector if isinstance(learn.model, MCMNet) else Recognizer).load(tmp_path / "run")
    torch.testing.assert_close(stored.model.state_dict(), learn.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(InputError, match="already holds a run"):
        learn.save_run(tmp_path / "run")


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, pd.DataFrame])
def test_memory_trains_the_same_model_as_files(generated, arrays, labels, tmp_path, kind):
    inputs = {name: kind(values) for name, values in arrays.items()}
    files = train_detector(generated / "features", generated / "labels.csv", tmp_path / "a", 5, epochs=1, **BRIEF)
    memory = train_detector(inputs, labels, tmp_path / "b", 5, epochs=1, **BRIEF)
    torch.testing.assert_close(memory.model.state_dict(), files.model.state_dict(), atol=0, rtol=0)
    assert evaluate(tmp_path / "b", inputs)["map"] == evaluate(tmp_path / "a", generated / "features")["map"]


def test_validation_videos_come_from_the_training_videos(arrays, labels):
    learn = detector_learner(arrays, labels.query("split != 'val'"), rate=5, **BRIEF)
    held = learn.dataset.videos("val")
    assert held and all(video.startswith("train") for video in held)
    assert learn.dataset.videos("test") == ["test00", "test01"]


class Scaled(MCMNet):
    def __init__(self, *arguments, scale: float = 1.0, **named):
        super().__init__(*arguments, **named)
        self.scale, self.bias = scale, torch.nn.Parameter(torch.zeros(1))

    def trunk(self, features, mask):
        return self.scale * super().trunk(features, mask) + self.bias


def test_a_subclass_trains_saves_and_reopens(arrays, labels, tmp_path):
    trained = train_detector(arrays, labels, tmp_path, 5, model=Scaled, scale="0.5", epochs=1, **BRIEF)
    reopened = Detector.load(tmp_path, model=Scaled)
    assert reopened.model.scale == 0.5 and reopened.model.bias.item() != 0
    assert reopened.detect(arrays["test00"], threshold=0).equals(trained.detect(arrays["test00"], threshold=0))
    with pytest.raises(InputError, match="model=Scaled"):
        Detector.load(tmp_path)


def test_clips_in_memory(tmp_path):
    random = np.random.default_rng(0)
    clips = [random.integers(0, 100, (8, 32, 32, 3), np.uint8) + np.uint8(150 * (n % 2)) for n in range(24)]
    table = pd.DataFrame({"video": clips, "label": ["dark", "light"] * 12})
    recognizer = train_recognizer(table, tmp_path, backbone="tiny", epochs=8)
    assert [recognizer.classify(clip, top=1)["label"].item() for clip in clips[:2]] == ["dark", "light"]


def test_a_model_whose_parts_were_swapped_is_refused_or_loads(arrays, labels, tmp_path):
    learn = detector_learner(arrays, labels, rate=5, **BRIEF)
    learn.model = copy.deepcopy(learn.model)
    torch.nn.init.zeros_(learn.model.step_head[2].weight)
    learn.save_run(tmp_path / "twin")
    torch.testing.assert_close(Detector.load(tmp_path / "twin").model.state_dict(), learn.model.state_dict())
    learn.model.step_head[1] = torch.nn.Tanh()
    with pytest.raises(InputError, match="layers have changed"):
        learn.save_run(tmp_path / "other")
    assert not (tmp_path / "other").exists()
