"The commands that read video: train-clips, classify, extract, and train, detect and report on videos."

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import FIXTURES, QUICK, SMALL_DETECTOR, encode
from safetensors.torch import save_file
from torch import nn

from tcm.core.errors import InputError
from tcm.dmtnet import DMTNet
from tcm.frontends.extractor import Extractor
from tcm.generated import render_videos
from tcm.inference.detector import Detector
from tcm.io.result_files import read_detections
from tcm.train.detector import train_detector

TINY = ["--backbone", "tiny", "--epochs", 2]
RECOGNIZER = FIXTURES / "recognizer-v1"


def test_train_clips_and_classify(tcm, clips, tmp_path):
    tcm("train-clips", clips, "--out", tmp_path / "run", *TINY)
    said = tcm(
        "classify", tmp_path / "run", clips, "--out", tmp_path / "named.csv", "--labels", clips, "--json", "--top", 6
    )
    assert json.loads(said.out)["clips"] == 18 and "24 of these clips were trained on" in said.err
    named = pd.read_csv(tmp_path / "named.csv").groupby("video")["score"]
    assert named.is_monotonic_decreasing.all() and named.sum().tolist() == pytest.approx([1] * 42, abs=1e-4)
    said = tcm(
        "classify", tmp_path / "run", clips / "val", "--out", tmp_path / "named.csv", "--labels", clips, "--json"
    )
    assert json.loads(said.out)["top1"] == pd.read_csv(tmp_path / "run/history.csv")["val_top1"].iloc[-1]


def test_bad_clips_are_named_before_training(tcm, clips, tmp_path):
    folder = shutil.copytree(clips / "train", tmp_path / "clips")
    assert (
        "preset is not a" in tcm("train-clips", folder, "--out", tmp_path / "run", "--set", "preset=x", fails=True).err
    )
    (folder / "wave").mkdir()
    assert "wave has no videos" in tcm("train-clips", folder, "--out", tmp_path / "run", *TINY, fails=True).err
    (folder / "wave/broken.mp4").write_text("junk")
    assert "broken.mp4" in tcm("train-clips", folder, "--out", tmp_path / "run", *TINY, fails=True).err
    assert not (tmp_path / "run").exists()
    assert "broken.mp4" in tcm("classify", RECOGNIZER, folder, "--out", tmp_path / "named.csv", fails=True).err
    assert pd.read_csv(tmp_path / "named.csv")["video"].nunique() == 24


def test_weights_from_a_local_file_and_a_probe_that_sees_no_motion(tcm, clips, tmp_path):
    weights = timm.create_model("resnet18").state_dict()
    save_file(weights, path := tmp_path / "resnet18.safetensors")
    assert torch.equal(DMTNet(2, backbone="resnet18", pretrained=path).backbone.conv1.weight, weights["conv1.weight"])
    said = tcm(
        "train-clips",
        clips,
        "--out",
        tmp_path / "run",
        "--epochs",
        1,
        "--backbone",
        "resnet18",
        "--set",
        f"pretrained={path}",
    )
    assert "0 stages frozen" in said.err


@pytest.fixture
def scene(tmp_path):
    render_videos(tmp_path, {"train": 2, "test": 1}, seconds=25)
    return tmp_path


def test_videos_in_one_step_and_a_moved_run(tcm, scene):
    shutil.copytree(RECOGNIZER, scene / "recognizer")
    tcm(
        "train",
        scene / "videos",
        scene / "labels.csv",
        "--out",
        scene / "run",
        "--backbone",
        scene / "recognizer",
        *QUICK,
    )
    tcm("extract", scene / "videos", "--out", scene / "features", "--backbone", scene / "recognizer")
    shutil.rmtree(scene / "recognizer")
    shutil.rmtree(scene / "run/features")
    moved = (scene / "run").rename(scene / "moved")
    for source in ("videos", "features"):
        tcm("detect", moved, scene / source, "--out", scene / f"{source}.csv", "--all")
    assert (scene / "videos.csv").read_text() == (scene / "features.csv").read_text()

    tcm("train", scene / "features", scene / "labels.csv", "--out", scene / "again", *QUICK)
    (scene / "videos/empty.mp4").touch()
    assert (
        "empty.mp4"
        in tcm("detect", scene / "again", scene / "videos", "--out", scene / "again.csv", "--all", fails=True).err
    )
    assert read_detections(scene / "again.csv").equals(read_detections(scene / "videos.csv"))


def test_features_of_another_extractor_are_neither_reused_nor_accepted(tcm, scene):
    extract = ["extract", scene / "videos", "--out", scene / "features", "--backbone", RECOGNIZER]
    tcm(*extract)
    tcm("train", scene / "features", scene / "labels.csv", "--out", scene / "run", *QUICK)
    tcm(*extract, "--rate", 2)
    assert len(np.load(scene / "features/test00.npy")) == 50
    assert (
        "extractor is not the one"
        in tcm("detect", scene / "run", scene / "features", "--out", scene / "a.csv", fails=True).err
    )
    np.save(scene / "features/test00.npy", np.zeros((3, 3)))
    assert "tcm did not write it" in tcm(*extract, fails=True).err


@pytest.mark.slow
def test_an_event_is_located_to_one_step_in_any_kind_of_file(tmp_path):
    def flashes(times, starts):
        room = np.tile(np.arange(48, dtype=np.uint8)[:, None], (32, 1, 3))  # a black picture would be missing footage
        return (room + 200 * any(0 <= time - start < 1.6 for start in starts) for time in times)

    random, steady, rows = np.random.default_rng(0), np.arange(500) / 25, []
    (tmp_path / "videos").mkdir()
    for number in range(6):
        starts = np.array([1, 7, 13]) + random.uniform(0, 4, 3)
        encode(tmp_path / f"videos/{number}.mp4", flashes(steady, starts))
        rows += [(number, "flash", start, start + 1.6, "train") for start in starts]
    pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"]).to_csv(tmp_path / "labels.csv")
    extractor = Extractor.create(nn.AdaptiveAvgPool2d(2), size=8)
    train_detector(
        tmp_path / "videos", tmp_path / "labels.csv", tmp_path / "run", backbone=extractor, epochs=4, **SMALL_DETECTOR
    )

    uneven = np.concatenate([np.arange(0, 5, 0.02), np.arange(5, 20, 0.1)])
    files = {
        "steady.mp4": (steady, {}),
        "uneven.mkv": (uneven, {"times": uneven}),
        "rotated.mov": (steady, {"rotation": 90}),
        "late.ts": (steady, {"times": steady + 4.3}),
    }
    detector = Detector.load(tmp_path / "run", extractor)
    for name, (times, options) in files.items():
        found = detector.detect(encode(tmp_path / name, flashes(times, [11.0]), **options))
        np.testing.assert_allclose(found[["start", "end"]], [[11, 12.6]], atol=1 / 5, err_msg=name)
    with pytest.raises(InputError, match="your own module"):
        Detector.load(tmp_path / "run").detect(tmp_path / "steady.mp4")


@pytest.mark.slow
def test_the_default_extractor_and_recognizer_download_and_run(tcm, scene, clips):
    tcm("train", scene / "videos", scene / "labels.csv", "--out", scene / "run", "--epochs", 3)
    tcm("report", scene / "run", scene / "videos", "--out", scene / "report.html")
    assert "Grad-CAM over the frames" in (scene / "report.html").read_text("utf-8")
    tcm("train-clips", clips, "--out", scene / "recognizer", "--epochs", 1)
    assert len(pd.read_csv(scene / "recognizer/history.csv")) == 1
