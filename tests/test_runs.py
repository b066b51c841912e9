"Stored runs and features: every released format opens, damage is named, and ONNX agrees with torch."

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import FIXTURES

from tcm.inference.detector import Detector
from tcm.inference.evaluate import evaluate
from tcm.inference.recognizer import Recognizer

DETECTOR, RECOGNIZER, VIDEO = FIXTURES / "detector-v1", FIXTURES / "recognizer-v1", FIXTURES / "scene.mp4"


@pytest.fixture(autouse=True)
def same_on_any_processor(monkeypatch):
    monkeypatch.setenv("TCM_FLOAT32", "1")


def assert_same_actions(detector, given, expected):
    "Version 1 went on to snap each boundary to the per-step scores, by up to about a model step."
    found, times = detector.detect(given), ["start", "end"]
    pd.testing.assert_frame_equal(found.drop(columns=times), expected.drop(columns=times), atol=0.03)
    np.testing.assert_allclose(found[times], expected[times], atol=detector.framing.step)


@pytest.mark.parametrize("given", [VIDEO, FIXTURES / "features-v1"])
def test_version_1_detector_and_features(given):
    expected = pd.read_csv(FIXTURES / "scene-detections.csv")
    assert_same_actions(Detector.load(DETECTOR), given, expected)


def test_version_1_detector_of_poses():
    "It was trained on generated tracks, with speeds and distances, and with `frame_idx` among its channels."
    detector, expected = Detector.load(FIXTURES / "poses-v1"), pd.read_csv(FIXTURES / "pen-detections.csv")
    assert detector.framing.scaler.channels == 7
    assert_same_actions(detector, FIXTURES / "pen.csv", expected)


def test_version_1_recognizer():
    expected = pd.read_csv(FIXTURES / "scene-classes.csv")
    pd.testing.assert_frame_equal(Recognizer.load(RECOGNIZER).classify(VIDEO, top=2), expected, atol=0.02)


VERSION_2 = [("learned", VIDEO), ("frozen", VIDEO), ("frozen", FIXTURES / "features-v2")]
VERSION_2 += [("poses", FIXTURES / "hen.csv"), ("folds", FIXTURES / "hen.csv")]


@pytest.mark.parametrize("kind, given", VERSION_2)
def test_version_2_detectors_and_features(kind, given):
    expected = pd.read_csv(FIXTURES / f"{kind}-v2-detections.csv")
    pd.testing.assert_frame_equal(Detector.load(FIXTURES / f"{kind}-v2").detect(given), expected, atol=0.01)


def test_version_2_folds_keep_their_scores():
    result = evaluate(FIXTURES / "folds-v2", FIXTURES / "hen.csv")
    scores = [result["map"], result["agreement"]["kappa"], result["frame_map"]]
    assert result["split"] == "out-of-fold" and scores == pytest.approx([100, 0.97345, 99.8265], abs=1e-4)


def test_version_2_recognizer():
    found = Recognizer.load(FIXTURES / "recognizer-v2").classify(VIDEO, top=2)
    pd.testing.assert_frame_equal(found, pd.read_csv(FIXTURES / "scene-classes-v2.csv"), atol=0.01)


DAMAGE = {
    "cut weights": ("model.safetensors", lambda content: content[:-100], "damaged"),
    "a changed weight": (
        "model.safetensors",
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        "damaged",
    ),
    "cut settings": ("config.json", lambda content: content[:50], "damaged"),
    "a lost setting": ("config.json", lambda content: content.replace(b'"classes"', b'"other"'), "damaged"),
    "a newer format": (
        "config.json",
        lambda content: content.replace(b'"format_version": 1', b'"format_version": 99'),
        "Upgrade",
    ),
}


@pytest.mark.parametrize("case", DAMAGE)
@pytest.mark.parametrize("command, run", [("detect", DETECTOR), ("classify", RECOGNIZER)])
def test_damaged_runs(tcm, tmp_path, command, run, case):
    name, spoil, message = DAMAGE[case]
    file = shutil.copytree(run, tmp_path / "run") / name
    file.write_bytes(spoil(file.read_bytes()))
    assert message in tcm(command, tmp_path / "run", VIDEO, "--out", tmp_path / "a.csv", fails=True).err


def test_the_wrong_kind_of_run(tcm, tmp_path):
    assert "holds a recognizer" in tcm("detect", RECOGNIZER, VIDEO, "--out", tmp_path / "a.csv", fails=True).err
    assert "not a run folder" in tcm("classify", tmp_path, VIDEO, "--out", tmp_path / "a.csv", fails=True).err


@pytest.mark.parametrize("run, kind", [(DETECTOR, Detector), (RECOGNIZER, Recognizer)])
@pytest.mark.slow
def test_onnx(tcm, tmp_path, run, kind):
    tcm("export", run, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    torch.manual_seed(0)
    inputs = {item.name: torch.randn(item.shape) for item in session.get_inputs()}
    if kind is Detector:
        inputs["mask"] = torch.arange(inputs["mask"].shape[1])[None] < 21
    loaded = kind.load(run)
    expected = loaded.model.cpu()(*inputs.values())
    results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    for theirs, ours in zip(results, expected if kind is Detector else [expected], strict=True):
        np.testing.assert_allclose(theirs, ours.detach(), atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["tcm"])["classes"] == loaded.classes
