"What training chooses on held-out videos, and what `--effort best` trains. All data is generated."

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, SMALL_DETECTOR

from tcm.bench.own_run import run_gflops
from tcm.flops import count_flops
from tcm.frontends.clip_defaults import MODEL
from tcm.generated import render_videos
from tcm.inference.detector import Detector
from tcm.io.video import write_video
from tcm.recipe.ethogram import Ethogram
from tcm.train.detector import detector_learner, train_detector
from tcm.train.recognizer import train_recognizer


def test_the_best_effort_trains_reopens_and_goes_on(tcm, generated, tmp_path):
    data = [generated / "features", generated / "labels.csv", "--rate", 5]
    tcm("train", *data, "--out", tmp_path / "run", *QUICK, "--effort", "best")
    heads = [member.step_head[0].weight for member in Detector.load(tmp_path / "run").model.members]
    assert len(heads) == 3 and not torch.equal(heads[0], heads[1])
    tcm("train", *data, "--out", tmp_path / "alone", *QUICK, "--effort", "best", "--set", "members=1", "--seed", 2000)
    torch.testing.assert_close(Detector.load(tmp_path / "alone").model.step_head[0].weight, heads[2], atol=0, rtol=0)
    one = count_flops(Detector.load(tmp_path / "run").model.members[0], torch.zeros(1, 24, 128))[""] / 1e9
    assert run_gflops(tmp_path / "run") == pytest.approx(3 * one)
    further = detector_learner(*data[:2], 5, from_run=tmp_path / "run")
    assert torch.equal(further.model.members[2].step_head[0].weight, heads[2])
    assert (
        "'quick', 'normal' or 'best'" in tcm("train", *data, "--out", tmp_path / "b", "--effort", "x", fails=True).err
    )


def test_a_class_is_cut_at_its_own_threshold_unless_one_is_given():
    detector = Detector(None, ["bite", "walk"], None, threshold=0.4, ethogram=Ethogram(), factors={"bite": 0.5})
    found = pd.DataFrame({"label": ["bite", "bite", "walk"], "start": [0, 5, 9], "score": [0.25, 0.15, 0.25]})
    found, spans = found.assign(end=found["start"] + 1), np.array([[0, 20]])
    assert detector.bouts(found, spans)[["label", "score"]].to_numpy().tolist() == [["bite", 0.25]]
    assert detector.bouts(found, spans, threshold=0.3).empty and replace(detector, factors={}).bouts(found, spans).empty


@pytest.mark.parametrize("folds", [None, 2])
def test_a_run_keeps_the_factors_that_held_out_videos_chose(generated, tmp_path, monkeypatch, folds):
    labels, scored = pd.read_csv(generated / "labels.csv"), []

    def factors(truth, found, threshold):
        scored.append(len(truth))
        return {"flash": 0.5}

    monkeypatch.setattr(f"tcm.train.{'folds' if folds else 'calibration'}.class_factors", factors)
    settings = SMALL_DETECTOR | {"epochs": 1, "updates_per_epoch": 2, "folds": folds}
    detector = train_detector(generated / "features", labels, tmp_path / "run", 5, **settings)
    held_out = labels["split"].isin(["train", "val"] if folds else ["val"])
    assert detector.factors == {"flash": 0.5} and scored == [held_out.sum()]


def sliding(random, place, step, n_frames=16):
    "A square that slides up or down, before a `place`."
    frames = np.repeat(place[None], n_frames, axis=0)
    top, left = 13 - 8 * step + random.integers(-2, 3), random.integers(4, 20)
    shade = random.choice([0, 255])
    for number, frame in enumerate(frames):
        frame[top + step * number :, left : left + 8][:6] = shade
    return frames


def misleading(random):
    "Clips, labels and splits. Each class has two places of its own in training, and the other's in the test."
    places = random.integers(60, 200, (4, 4, 4, 3)).repeat(8, 1).repeat(8, 2).astype(np.uint8)
    for split, count in {"train": 6, "test": 3}.items():
        for number, place in enumerate(places):
            step = 1 if (number < 2) == (split == "train") else -1
            yield from ((sliding(random, place, step), ["down", "up"][step < 0], split) for _ in range(count))


@pytest.mark.slow
@pytest.mark.parametrize("sideways", [False, True])
def test_the_recognizer_learns_the_action_where_the_scene_misleads(tmp_path, monkeypatch, sideways):
    monkeypatch.setitem(MODEL, "backbone", "resnet18.a1_in1k")
    clips = pd.DataFrame(misleading(np.random.default_rng(0)), columns=["video", "label", "split"])
    if sideways:  # so that mirroring would exchange the classes
        clips["video"] = clips["video"].map(lambda clip: clip.swapaxes(1, 2).copy())
    recognizer = train_recognizer(clips, tmp_path / "run", epochs=25)
    tests = clips.query("split == 'test'")
    assert (tests["video"].map(lambda clip: recognizer.score(clip).idxmax()) == tests["label"]).mean() > 0.9


@pytest.mark.slow
def test_a_detector_of_motion_alone_reopens_and_exports(tcm, tmp_path):
    rows = []
    for number, (frames, label, split) in enumerate(misleading(np.random.default_rng(0))):
        write_video(tmp_path / f"videos/v{number}.mp4", [frames[0]] * 8 + list(frames) + [frames[-1]] * 8, 8)
        rows.append((f"v{number}", label, 1, 3, split))
    pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"]).to_csv(tmp_path / "labels.csv", index=False)
    options = ["--set", "flow=true", "--crop", "full", "--epochs", 2, "--score"]
    said = tcm("train", tmp_path / "videos", tmp_path / "labels.csv", "--out", tmp_path / "run", *options)
    assert json.loads(said.out)["map"] > 80
    tcm("export", tmp_path / "run", "--out", tmp_path / "model.onnx")


@pytest.mark.slow
def test_the_best_effort_reports_and_exports(tcm, tmp_path):
    render_videos(scene := tmp_path / "scene", {"train": 2, "test": 1}, seconds=20)
    data = [scene / "videos", scene / "labels.csv", "--encoder", "frozen"]
    tcm("train", *data, "--out", tmp_path / "run", *QUICK, "--effort", "best")
    tcm("report", tmp_path / "run", scene / "videos", "--out", tmp_path / "report.html")
    tcm("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    detector = Detector.load(tmp_path / "run")
    values = torch.randn(1, detector.model.in_channels, detector.framing.window)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    feed = {"features": values.numpy(), "mask": np.ones((1, values.shape[2]), bool)}
    (scores,) = session.run(["step_classes"], {own.name: feed[own.name] for own in session.get_inputs()})
    np.testing.assert_allclose(scores, detector.model(values).step_classes.detach(), atol=1e-3)
