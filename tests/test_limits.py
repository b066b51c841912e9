"Oversized inputs are refused under a memory cap, and long ones take no more memory than short ones."

import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from helpers import encode, numbered

from tcm.core.errors import LIMITS, InputError
from tcm.inference.detector import Detector
from tcm.io.labels.read import read_labels
from tcm.io.video import measure

CAPPED = """
import resource, sys
from tcm.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
main(sys.argv[1:])
"""


def claim(file, shape):
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_refusals_under_a_memory_cap(tmp_path):
    (inputs := tmp_path / "inputs").mkdir()
    with (inputs / "a.npy").open("wb") as file:
        claim(file, (10**9, 2048))
    with zipfile.ZipFile(inputs / "b.npz", "w") as archive, archive.open("features.npy", "w") as file:
        claim(file, (10**8, 8))
    with h5py.File(inputs / "c.h5", "w") as file:
        file.create_dataset("c", (10**9, 2048), "f4", chunks=(8, 2048))
    encode(inputs / "d.mkv", [np.zeros((8200, 8200, 3), np.uint8)], "mjpeg", pixels="yuvj420p")
    (tmp_path / "labels.csv").write_text("video,label,start,end\n" + "".join(f"{name},x,0,1\n" for name in "abcd"))
    (tmp_path / "classes.csv").write_text("video,label,start,end\n" + "".join(f"a,{n},0,1\n" for n in range(10_001)))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(3 * 10**9)

    def check(*arguments):
        done = subprocess.run(
            [sys.executable, "-c", CAPPED, "check", *arguments], capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stdout + done.stderr

    said = check(tmp_path / "labels.csv", inputs)
    assert "values in one array, and the limit" in said and "100,000,000 steps" in said and "pixels in a frame" in said
    assert "10,001 classes" in check(tmp_path / "classes.csv") and "bytes in a table" in check(tmp_path / "huge.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize("case", ["poses", "frames", "folds"])
def test_training_refuses_under_a_memory_cap(tmp_path, generated, case):
    (inputs := tmp_path / "inputs").mkdir()
    (labels := tmp_path / "labels.csv").write_text("video,label,start,end,split\na,x,0,1,train\n")
    if case == "poses":
        with h5py.File(inputs / "a.analysis.h5", "w") as file:
            file.create_dataset("tracks", (2, 2, 20, 10**7), "f8", chunks=(2, 2, 20, 64))
            file["node_names"], file["track_names"] = [f"point{n}" for n in range(20)], ["first", "second"]
        options, refusal = ["--rate", "30"], "values in a pose file"
    elif case == "frames":
        encode(inputs / "a.mp4", [np.zeros((32, 32, 3), np.uint8)] * 2500, times=range(2500))
        options, refusal = ["--encoder", "learn", "--rate", "1000", "--trust-times"], "overfill the cache"
    else:
        inputs, labels = generated / "features", generated / "labels.csv"
        options, refusal = ["--rate", "5", "--folds", "1000000"], "--folds must be from 2 to 50"
    code = "import tcm.train.detector" + CAPPED.replace("2**30", "2**31")  # PyTorch and fastai take one of the two
    arguments = [sys.executable, "-c", code, "train", inputs, labels, "--out", tmp_path / "run", *options]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and refusal in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()


def test_rows_and_duration(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="seconds of video"):
        measure(encode(tmp_path / "a.mkv", map(numbered, range(2)), "mjpeg", [0, 2e6], pixels="yuvj420p"))
    monkeypatch.setitem(LIMITS, "rows", 5)
    (tmp_path / "labels.csv").write_text("video,label,start,end\n" + "a,x,0,1\n" * 9)
    with pytest.raises(InputError, match="rows, and the limit is 5"):
        read_labels(tmp_path / "labels.csv").settle()


@pytest.mark.slow
def test_ten_hours_need_no_more_working_memory_than_one(run, generated):
    # Scores are NumPy's arrays, which are traced exactly. Resident memory would vary with the allocator.
    detector, values = Detector.load(run), np.tile(np.load(generated / "features/test00.npy"), (600, 1))
    found, peaks = [], []
    for part in (values[: len(values) // 10], values):
        tracemalloc.start()
        found.append(len(detector.detect(part)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 10e6, peaks  # keeping every stretch's scores would take about 90 MB
    assert found[1] == pytest.approx(10 * found[0], rel=0.02)
