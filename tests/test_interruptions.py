"Kills, Ctrl-C and full disks lose nothing."

import errno
import os
import shutil
import signal

import pytest
from helpers import FIXTURES, KILL, SMALL_DETECTOR, sets, stop

from tcm.inference.detector import Detector
from tcm.io.feature_files import FeatureSet
from tcm.train.loop import Epochs


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*.*")}


@pytest.fixture(params=["detector", "recognizer"])
def command(request, generated, clips):
    if request.param == "recognizer":
        return ["train-clips", clips, "--backbone", "tiny", "--epochs", 3]
    return [
        "train",
        generated / "features",
        generated / "labels.csv",
        "--rate",
        5,
        "--epochs",
        3,
        *sets(**SMALL_DETECTOR, updates_per_epoch=4),
    ]


@pytest.mark.slow
def test_a_real_kill_during_a_checkpoint(tcm, command, tmp_path, monkeypatch):
    tcm(*command, "--out", tmp_path / "whole")
    assert stop(6, KILL, *command, "--out", tmp_path / "run").returncode == -KILL
    assert (
        "seed was 0 and is now 1" in tcm(*command, "--out", tmp_path / "run", "--resume", "--seed", 1, fails=True).err
    )
    trained, before_train = [], Epochs.before_train
    monkeypatch.setattr(Epochs, "before_train", lambda self: (trained.append(len(self.history)), before_train(self)))
    for _ in range(2):  # the second time, the run is finished
        tcm(*command, "--out", tmp_path / "run", "--resume")
        assert contents(tmp_path / "run") == contents(tmp_path / "whole") and trained == [1, 2]


@pytest.mark.slow
def test_a_full_disk_at_every_write(tcm, command, tmp_path, monkeypatch):
    writes, limit = [], [1000]

    def fsync(file):
        writes.append(file)
        if len(writes) > limit[0]:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    tcm(*command, "--out", tmp_path / "whole")
    for allowed in range(len(writes)):
        limit[0] = len(writes) + allowed
        assert "No space left" in tcm(*command, "--out", tmp_path / str(allowed), fails=True).err
        limit[0] = 1000
        tcm(*command, "--out", tmp_path / str(allowed), "--resume")
        assert contents(tmp_path / str(allowed)) == contents(tmp_path / "whole"), allowed


@pytest.mark.slow
def test_ctrl_c_leaves_a_usable_run_and_changed_data_is_refused(tcm, generated, tmp_path):
    data = shutil.copytree(generated, tmp_path / "data")
    command = [
        "train",
        data / "features",
        data / "labels.csv",
        "--rate",
        5,
        "--out",
        tmp_path / "run",
        *sets(**SMALL_DETECTOR, updates_per_epoch=4),
    ]
    stopped = stop(6, signal.SIGINT, *command)
    assert stopped.returncode == 130 and "Traceback" not in stopped.stderr
    assert len(Detector.load(tmp_path / "run").detect(data / "features/test00.npy", threshold=0))
    shutil.copy(data / "features/train01.npy", data / "features/train00.npy")
    assert "inputs have changed" in tcm(*command, "--resume", fails=True).err


@pytest.mark.parametrize("write", [3, 4, 5, 6, 7, 8])
@pytest.mark.slow
def test_a_killed_extraction_never_passes_for_a_whole_one(tcm, tmp_path, write):
    command = ["extract", FIXTURES / "scene.mp4", "--out", tmp_path, "--backbone", FIXTURES / "recognizer-v1"]
    tcm(*command, "--rate", 2)
    assert stop(write, KILL, *command).returncode == -KILL
    tcm("detect", FIXTURES / "detector-v1", tmp_path, "--out", tmp_path / "found.json", fails=True)
    tcm(*command)
    features = FeatureSet.open(tmp_path)["scene"]
    assert len(features.values) == 5 * features.duration


def test_a_killed_detection_keeps_the_earlier_file(tcm, run, generated, tmp_path):
    command = ["detect", run, generated / "features", "--out", tmp_path / "found.csv"]
    tcm(*command)
    before = contents(tmp_path)
    assert stop(1, KILL, *command, "--all").returncode == -KILL
    assert contents(tmp_path) == before and list(before) == ["found.csv", "found.videos.csv"]
