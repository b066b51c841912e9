"Two gloo processes on loopback, started by torchrun."

import json
import subprocess

import pandas as pd
import pytest
from helpers import FIXTURES, SMALL_DETECTOR, sets, torchrun

from tcm.core.run import digest, load_tensors
from tcm.generated import render_videos

# Runs commands, and records which files this process wrote and the weights that it ended with.
WATCHER = """
import json, os, pathlib, sys
from tcm.cli import main
from tcm.core.run import digest
from tcm.train.processes import Distributed
seen, replace = {"wrote": []}, pathlib.Path.replace
pathlib.Path.replace = lambda self, target: (seen["wrote"].append(target.name), replace(self, target))
Distributed.after_epoch = lambda self: seen.update(weights=digest(self.model.state_dict()))
try:
    main(sys.argv[2:])
finally:
    pathlib.Path(sys.argv[1], os.environ["RANK"] + ".json").write_text(json.dumps(seen))
"""


@pytest.fixture
def two(tmp_path):
    def run(*arguments):
        (tmp_path / "watcher.py").write_text(WATCHER)
        torchrun("--nproc-per-node=2", tmp_path / "watcher.py", tmp_path, *arguments)
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]

    return run


def check_one_model_one_writer(first, second, run):
    assert first["weights"] == second["weights"] == digest(load_tensors(run / "model.safetensors")[0])
    assert "config.json" in first["wrote"] and second["wrote"] == []
    return pd.read_csv(run / "history.csv").iloc[-1]


@pytest.mark.slow
def test_detector(two, tcm, generated, tmp_path):
    run, features = tmp_path / "run", generated / "features"
    seen = two(
        "train", features, generated / "labels.csv", "--out", run, "--rate", 5, "--epochs", 2, *sets(**SMALL_DETECTOR)
    )
    last = check_one_model_one_writer(*seen, run)
    tcm("detect", run, features, "--out", tmp_path / "found.csv", "--all")
    recount = json.loads(tcm("evaluate", run, tmp_path / "found.csv", "--split", "val", "--json").out)
    assert last["val_map"] == pytest.approx(recount["map"], abs=1e-6) and recount["map"] > 20


@pytest.mark.slow
def test_recognizer(two, tcm, clips, tmp_path, monkeypatch):
    monkeypatch.setenv("TCM_FLOAT32", "1")  # so brief a run has close scores, which rounding would reorder
    run = tmp_path / "run"
    last = check_one_model_one_writer(
        *two("train-clips", clips, "--out", run, "--backbone", "tiny", "--epochs", 3), run
    )
    recount = json.loads(
        tcm("classify", run, clips / "val", "--labels", clips, "--out", tmp_path / "a.csv", "--json").out
    )
    assert (last["val_top1"], last["val_mean_class"]) == (recount["top1"], recount["mean_class"])


KILLER = """
import os, signal, sys
from tcm.cli import main
from tcm.train.loop import Epochs
Epochs.after_step = lambda self: (len(self.history), self.iter) == (1, 2) and os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_kill_and_a_resume_end_with_the_same_weights(two, generated, tmp_path):
    command = ["train", generated / "features", generated / "labels.csv", "--rate", 5, "--epochs", 3]
    command += sets(**SMALL_DETECTOR, updates_per_epoch=4)
    (tmp_path / "killer.py").write_text(KILLER)
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        torchrun("--nproc-per-node=2", tmp_path / "killer.py", *command, "--out", tmp_path / "run")
    assert len(pd.read_csv(tmp_path / "run/history.csv")) == 1
    resumed, whole = two(*command, "--out", tmp_path / "run", "--resume"), two(*command, "--out", tmp_path / "whole")
    assert resumed[0]["weights"] == resumed[1]["weights"] == whole[0]["weights"]


@pytest.mark.slow
def test_extraction_is_shared(two, tmp_path):
    render_videos(tmp_path, {"train": 3}, seconds=15)
    seen = two("extract", tmp_path / "videos", "--out", tmp_path / "features", "--backbone", FIXTURES / "recognizer-v1")
    written = [[name for name in process["wrote"] if name.endswith(".npy")] for process in seen]
    assert written == [["train00.npy", "train02.npy"], ["train01.npy"]]
