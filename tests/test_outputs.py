"No command replaces a file that is not its own, and no two trainings share a folder."

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import FIXTURES, KILL, QUICK, encode, numbered, stop

from tcm.core.files import find_files
from tcm.core.run import Run

DETECTOR, RECOGNIZER, VIDEO = FIXTURES / "detector-v1", FIXTURES / "recognizer-v1", FIXTURES / "scene.mp4"
FEATURES = FIXTURES / "features-v1"
WRITERS = {
    "found.csv": ["detect", DETECTOR, FEATURES, "--out", "found.csv"],
    "found.json": ["detect", DETECTOR, FEATURES, "--out", "found.json"],
    "found.vtt": ["detect", DETECTOR, FEATURES, "--out", "found.vtt"],
    "found.eaf": ["detect", DETECTOR, FEATURES, "--out", "found.eaf"],
    "found.boris": ["detect", DETECTOR, FEATURES, "--out", "found.boris"],
    "totals.csv": ["summarise", DETECTOR / "labels.csv", "--out", "totals.csv"],
    "labels/scene.csv": ["detect", DETECTOR, FEATURES, "--out", "found.csv", "--frame-scores", "labels"],
    "named.csv": ["classify", RECOGNIZER, VIDEO, "--out", "named.csv"],
    "read.csv": ["check", DETECTOR / "labels.csv", "--out", "read.csv"],
    "report.html": ["report", DETECTOR, FEATURES, "--out", "report.html"],
    "model.onnx": ["export", RECOGNIZER, "--out", "model.onnx"],
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("onnx" in name)) for name in WRITERS])
def test_only_our_own_unchanged_file_is_replaced(tcm, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("video,label,start,end,score\n", encoding="utf-16")
    for _ in ("somebody's own", "ours, but corrected since"):
        before = path.read_bytes()
        assert path.name in tcm(*WRITERS[name], fails=True).err and path.read_bytes() == before
        tcm(*WRITERS[name], "--overwrite")
        tcm(*WRITERS[name])
        assert path.read_bytes() != before
        path.write_bytes(path.read_bytes() + b"\n")


def test_not_even_overwrite_replaces_an_input_or_the_run(tcm, tmp_path):
    run = shutil.copytree(DETECTOR, tmp_path / "run")
    for name in ("labels.csv", "config.json", "extractor/config.json"):
        assert "needed" in tcm("detect", run, FEATURES, "--out", run / name, "--overwrite", fails=True).err
    assert "needed" in tcm("check", run / "labels.csv", "--out", run / "labels.csv", "--overwrite", fails=True).err


def test_the_next_day_s_video_of_the_same_name(tcm, tmp_path):
    for day, count in {"day1": 50, "day2": 25}.items():
        (tmp_path / day).mkdir()
        encode(tmp_path / day / "cam1.mp4", map(numbered, range(count)))
    options = ["--out", tmp_path / "features", "--backbone", RECOGNIZER]
    tcm("extract", tmp_path / "day1", *options)
    said = tcm("extract", tmp_path / "day2", *options, fails=True).err
    assert all(str(tmp_path / day / "cam1.mp4") in said for day in ("day1", "day2"))
    assert len(np.load(tmp_path / "features/cam1.npy")) == 10
    tcm("extract", tmp_path / "day2", *options, "--overwrite")
    assert len(np.load(tmp_path / "features/cam1.npy")) == 5


def test_version_1_features_are_kept_unless_their_video_was_misread(tcm, tmp_path, monkeypatch):
    folder = shutil.copytree(FEATURES, tmp_path / "features")
    for misread, version in [(False, 1), (True, 3)]:
        monkeypatch.setattr("tcm.io.video.Frame.is_mirrored", lambda frame, misread=misread: misread)
        tcm("extract", VIDEO, "--out", folder, "--backbone", RECOGNIZER)
        assert json.loads((folder / "scene.json").read_text())["format_version"] == version


@pytest.mark.parametrize("trainer", ["train", "train-clips"])
def test_a_run_is_locked_against_another_process(generated, clips, tmp_path, trainer):
    inputs = [generated / "features", generated / "labels.csv", "--rate", "5"] if trainer == "train" else [clips]
    command = [
        sys.executable,
        "-c",
        "from tcm.cli import main; main()",
        trainer,
        *inputs,
        "--out",
        tmp_path,
        "--resume",
    ]
    with Run(tmp_path).claim():
        second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1 and "being written by another training" in second.stderr
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("how", [signal.SIGTERM, KILL])
@pytest.mark.slow
def test_unfinished_files_do_not_stay(tcm, generated, tmp_path, how):
    train = ["train", generated / "features", generated / "labels.csv", "--rate", 5, "--out", tmp_path / "run", *QUICK]
    detect = ["detect", tmp_path / "run", generated / "features", "--out", tmp_path / "found.csv"]
    for write, command in [(2, [*train, "--resume"]), (12 + 2, detect)]:  # after an entry in the journal for each video
        assert stop(write, how, *command).returncode != 0
        assert bool(list(tmp_path.rglob(".partial-*"))) == (how == KILL)
        tcm(*command)
        assert not list(tmp_path.rglob(".partial-*"))


def test_only_real_runs_are_passed_over(tmp_path):
    shutil.copytree(DETECTOR, tmp_path / "run")
    for name in ("run/a.mp4", "day1/b.mp4", "day1/history.csv", "day1/config.json", "day1/extractor/c.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert [path.name for path in find_files(tmp_path, [".mp4"])] == ["b.mp4", "c.mp4"]
