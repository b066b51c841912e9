"One contract for every kind of input: ours, and those that a user brings."

import json
import shutil
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, SMALL_DETECTOR
from torch import nn

import tcm
from tcm.core.run import digest
from tcm.generated import generate_features, render_videos
from tcm.io.inputs import find_inputs


class Text(tcm.Frontend):
    kind: str = "text"
    suffixes = (".values",)
    rate: float = 1

    def open(self, source, reading):
        return tcm.Features(np.loadtxt(source.path), tcm.Clock(self.rate))


class Means(nn.Module):
    channels, reach = 8, 1

    def __init__(self):
        super().__init__()
        self.time = nn.Conv1d(5, 8, 3, padding=1)

    def forward(self, pictures):
        return self.time(pictures.mean((3, 4)).mT).mT


class Case(NamedTuple):
    kind: str
    inputs: str
    training: dict
    own: dict = {}


GRID = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
CASES = {
    "arrays": Case("arrays", "arrays/features", {"rate": 5}),
    "poses": Case("poses", "arrays/tracks", {"rate": 5}),
    "frozen": Case("frozen", "filmed/videos", {"encoder": "frozen", "crop": "full"}),
    "learned": Case("learned", "filmed/videos", {"encoder": "learn", "crop": "full", "frame_size": 32}),
    "own frozen": Case("frozen", "filmed/videos", {"backbone": GRID}, {"extractor": GRID}),
    "own learned": Case("learned", "filmed/videos", {"encoder": Means, "crop": "full"}, {"encoder": Means}),
    "own kind": Case("text", "arrays/texts", {"frontend": Text(rate=5)}, {"frontend": Text}),
}
BRIEF = SMALL_DETECTOR | {"epochs": 2, "updates_per_epoch": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    generate_features(folder / "arrays", {"train": 3, "test": 1}, seconds=24)
    render_videos(folder / "filmed", {"train": 3, "test": 1}, seconds=12)
    for name in ("tracks", "texts"):
        (folder / "arrays" / name).mkdir()
    for path in (folder / "arrays/features").glob("*.npy"):
        values = np.load(path)
        np.savetxt(folder / f"arrays/texts/{path.stem}.values", values)
        walk = 200 + random.normal(size=(len(values), 1, 1, 2)).cumsum(axis=0)
        body = np.array([[0, 0], [10, 0], [20, 5]]) + random.normal(size=(len(values), 1, 3, 2))
        np.save(folder / f"arrays/tracks/{path.name}", walk + body)
    return folder


@pytest.fixture(scope="module", params=CASES)
def trained(request, data, tmp_path_factory):
    case, run = CASES[request.param], tmp_path_factory.mktemp("run")
    inputs, labels = data / case.inputs, (data / case.inputs).with_name("labels.csv")
    learn = tcm.detector_learner(inputs, labels, validation=0, **case.training, **BRIEF)
    learn.fit_schedule()
    learn.save_run(run)
    return case, inputs, labels, learn, run


def test_a_run_reopens_as_the_detector_that_was_trained(trained):
    case, inputs, _, learn, run = trained
    assert json.loads((run / "config.json").read_text())["frontend"]["kind"] == case.kind
    reopened, video = tcm.Detector.load(run, **case.own), next(inputs.glob("test00.*"))
    found = reopened.detect(video, threshold=0)
    assert len(found) > 10
    pd.testing.assert_frame_equal(found, learn.detector.detect(video, threshold=0))


def test_detection_sees_what_training_saw(trained):
    case, inputs, _, learn, run = trained
    detector = tcm.Detector.load(run, **case.own)
    opened = detector.features(find_inputs(inputs, suffixes=detector.frontend.suffixes)["train00"])
    seen = learn.detector.frontend.encode(learn.dataset.inputs["train00"])
    assert opened.clock == seen.clock and opened.duration == pytest.approx(seen.duration)
    np.testing.assert_allclose(opened.values, seen.values, atol=0.05)


def test_the_command_s_way_gives_the_same_weights_and_resumes(trained, tmp_path):
    case, inputs, labels, learn, _ = trained
    for resume in (False, True):
        detector = tcm.train_detector(inputs, labels, tmp_path, resume=resume, **case.training, **BRIEF)
        assert digest(detector.trained.state_dict()) == digest(learn.model.state_dict())


@pytest.mark.slow
def test_a_later_run_keeps_the_front_end_and_cross_validates(trained, tmp_path):
    case, inputs, labels, _, run = trained
    own = {name.replace("extractor", "backbone"): value for name, value in case.own.items()}
    later = tcm.train_detector(inputs, labels, tmp_path, from_run=run, folds=2, **own, **BRIEF)
    assert later.frontend.model_dump() == tcm.Detector.load(run, **case.own).frontend.model_dump()
    assert tcm.evaluate(tmp_path, inputs, **case.own)["out_of_fold"]["videos"] == 3


def test_results_totals_and_the_report(trained, tmp_path):
    case, inputs, _, _, run = trained
    assert tcm.detect_files(run, inputs, tmp_path / "found.csv", **case.own) == []
    totals = tcm.summarise(tmp_path / "found.csv")
    assert totals["video"].nunique() == 4 and set(totals["watched_seconds"]) == {12 if "videos" in case.inputs else 24}
    assert tcm.report(run, inputs, tmp_path / "report.html", **case.own) == []
    assert "<h3>test00</h3>" in (tmp_path / "report.html").read_text("utf-8")


def test_a_run_names_the_code_that_it_needs(trained):
    case, inputs, _, _, run = trained
    if case.own:
        with pytest.raises(tcm.InputError, match=f"{next(iter(case.own))}="):
            tcm.Detector.load(run).detect(inputs)


def test_a_file_that_a_front_end_cannot_open_is_named(data, tmp_path):
    inputs, labels = shutil.copytree(data / "arrays/texts", tmp_path / "texts"), data / "arrays/labels.csv"
    tcm.train_detector(inputs, labels, tmp_path / "run", frontend=Text(rate=5), **BRIEF)
    assert tcm.evaluate(tmp_path / "run", inputs / "test00.values", frontend=Text)["videos"] == 1
    (inputs / "train01.values").write_text("not numbers")
    (failure,) = tcm.detect_files(tmp_path / "run", inputs, tmp_path / "found.csv", frontend=Text)
    assert "train01.values cannot be read" in failure
    with pytest.raises(tcm.InputError, match="train01.values cannot be read"):
        tcm.detector_learner(inputs, labels, frontend=Text(rate=5))


@pytest.mark.parametrize("changed", [{"encoder": "frozen"}, {"encoder": Means}, {"backbone": GRID}, {"rate": 1}])
def test_a_later_run_cannot_change_how_videos_are_read(data, changed):
    inputs, labels = data / "filmed/videos", data / "filmed/labels.csv"
    with pytest.raises(tcm.InputError, match="cannot change|has our own encoder"):
        tcm.detector_learner(inputs, labels, from_run=FIXTURES / "learned-v2", **changed)
