"Oversized inputs are refused under a memory cap, and long ones take no more memory than short ones."

import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from helpers import encode, numbered

from tcm.core.errors import LIMITS, InputError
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
    assert (
        said.count("values in one array, and the limit") >= 2
        and "100,000,000 steps" in said
        and "pixels in a frame" in said
    )
    assert "10,001 classes" in check(tmp_path / "classes.csv") and "bytes in a table" in check(tmp_path / "huge.csv")


def test_rows_and_duration(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="seconds of video"):
        measure(encode(tmp_path / "a.mkv", map(numbered, range(2)), "mjpeg", [0, 2e6], pixels="yuvj420p"))
    monkeypatch.setitem(LIMITS, "rows", 5)
    (tmp_path / "labels.csv").write_text("video,label,start,end\n" + "a,x,0,1\n" * 9)
    with pytest.raises(InputError, match="rows, and the limit is 5"):
        read_labels(tmp_path / "labels.csv").settle()


# The kernel's own high-water mark counts torch's memory, which Python's tracing does not see.
MEASURED = """
import pathlib, re, sys
import numpy as np
from tcm.inference.detector import Detector
detector, values = Detector.load(sys.argv[1]), np.tile(np.load(sys.argv[2]), (600, 1))
for part in (values[: len(values) // 10], values):
    found = detector.detect(part)
    print(len(found), 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak of resident memory")
def test_ten_hours_need_no_more_working_memory_than_one(run, generated):
    command = [sys.executable, "-c", MEASURED, run, generated / "features/test00.npy"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found_in_one, peak_for_one, found_in_ten, peak_for_ten = map(int, printed.split())
    assert peak_for_ten - peak_for_one < 20e6  # keeping every stretch's scores would take about 90 MB
    assert found_in_ten == pytest.approx(10 * found_in_one, rel=0.02)
