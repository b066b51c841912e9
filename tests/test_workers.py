"Jobs side by side: the same results on one core and on two, forked or spawned, and no worker left behind."

import os
import subprocess
import sys
import time

import joblib
import psutil
import pytest
from helpers import QUICK, SMALL_DETECTOR, needs_posix, sets, torchrun

pytestmark = pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")

# Runs a command under a start method. Spawned workers are slow to start, so this process waits for one to take a job.
COMMAND = """
import multiprocessing, sys, time
from tcm.cli import main
from tcm.core import workers
multiprocessing.set_start_method(sys.argv[1])
take = workers._take
def patient(pending, backlog=None):
    count, began = len(pending), time.time()
    while backlog is None and workers.taking and len(pending) == count > 0:
        assert time.time() < began + 100, "no worker took a job"
        time.sleep(0.05)
    return take(pending, backlog or 0)
def pool(*arguments, real=workers._pool):
    workers.taking = True
    print("a pool")
    return real(*arguments)
workers._take, workers._pool, workers.taking = patient, pool, False
main(sys.argv[2:])
"""


def start(method, cores, *words):
    command = [sys.executable, "-c", COMMAND, method, *map(str, words)]
    return subprocess.Popen(
        command, env=os.environ | {"OMP_NUM_THREADS": str(cores)}, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_results_do_not_depend_on_the_workers(generated, tmp_path, method):
    needs_posix()
    files = {}
    for cores in (1, 2):
        out, inputs = tmp_path / str(cores), generated / "features"
        train = ["train", inputs, generated / "labels.csv", "--rate", 5, "--out", out / "run", "--folds", 3, *QUICK]
        best = [*train[:6], out / "best", "--effort", "best", *QUICK]
        for words in (train, best, ["detect", out / "run", inputs, "--out", out / "found.csv", "--all"]):
            process = start(method, cores, *words)
            assert ("a pool" in process.communicate()[0]) == (cores == 2) and process.returncode == 0
        files[cores] = {path.relative_to(out): path.read_bytes() for path in out.rglob("[!.]*.*")}
    assert files[1] == files[2] and len(files[1]) > 8


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_kill_leaves_no_worker(generated, tmp_path, method):
    needs_posix()
    words = [generated / "features", generated / "labels.csv", "--rate", 5, "--out", tmp_path, "--folds", 2]
    process = start(method, 2, "train", *words, *sets(**SMALL_DETECTOR, epochs=10_000))
    while not list(tmp_path.glob(".tcm-frames/fold-1/config.json")):
        assert process.poll() is None
        time.sleep(0.1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    _, left = psutil.wait_procs(children, timeout=5)
    assert children and not [child for child in left if child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_detecting_under_torchrun(tcm, run, generated, tmp_path):
    tcm("detect", run, generated / "features", "--out", tmp_path / "alone.csv")
    torchrun(
        "--nproc-per-node=2", "--no-python", "tcm", "detect", run, generated / "features", "--out", tmp_path / "two.csv"
    )
    for suffix in (".csv", ".videos.csv"):
        assert (tmp_path / f"alone{suffix}").read_text() == (tmp_path / f"two{suffix}").read_text()
