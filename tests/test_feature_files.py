"Feature files of every kind, through a trained run."

import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK

from tcm.core.errors import InputError
from tcm.inference.detector import Detector
from tcm.io.feature_files import FeatureSet


@pytest.fixture(scope="module")
def detector(run):
    return Detector.load(run)


@pytest.fixture(scope="module")
def values(generated):
    return np.load(generated / "features/test00.npy")


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["video"] = values


def write_tracker_csv(path, values):
    columns = pd.MultiIndex.from_product([["tracker"], range(12), ["x", "y"]], names=["scorer", "bodyparts", "coords"])
    pd.DataFrame(values, columns=columns.set_levels([f"part{n}" for n in range(12)], level=1)).to_csv(path)


WRITERS = {
    "float16.npy": lambda path, values: np.save(path, values.astype("float16")),
    "float64.npy": lambda path, values: np.save(path, values.astype(">f8")),
    "unit_axes.npy": lambda path, values: np.save(path, values[:, None, None]),
    "channels_first.npy": lambda path, values: np.save(path, values.T),
    "a.npz": np.savez_compressed,
    "a.pt": lambda path, values: torch.save(torch.tensor(values), path),
    "bare.csv": lambda path, values: np.savetxt(path, values, delimiter=","),
    "pandas.csv": lambda path, values: pd.DataFrame(values).to_csv(path),
    "numbered_header.csv": lambda path, values: pd.DataFrame(values).to_csv(path, index=False),
    "excel.csv": lambda path, values: (
        pd.DataFrame(values).add_prefix("f").to_csv(path, index=False, sep=";", decimal=",", encoding="utf-8-sig")
    ),
    "tracker.csv": write_tracker_csv,
    "a.h5": write_hdf5,
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_give_the_same_detections(tmp_path, detector, values, name):
    WRITERS[name](tmp_path / name, values)
    found, expected = (detector.detect(given).drop(columns="video") for given in (tmp_path / name, values))
    assert len(expected) > 5
    pd.testing.assert_frame_equal(found, expected, atol=0.01)


def test_rows_that_are_all_missing_keep_their_place(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n,\n1,2\nNaN,NA\n3,4\n,\n")
    np.testing.assert_equal(FeatureSet.open(tmp_path, 1)["a"].values[:, 0], [np.nan, 1, np.nan, 3])


def test_code_in_a_file_is_never_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Planted(), tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.array([Planted()]), allow_pickle=True)
    np.savez(tmp_path / "c.npz", np.array([Planted()]))
    (tmp_path / "d.npy").write_bytes(pickle.dumps(Planted()))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match=path.name):
            FeatureSet.open(path, 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("n_steps", [1, 2, 37, 129, 3001])
def test_any_length_with_gaps(detector, values, n_steps):
    gappy = np.resize(values, (n_steps, 24))
    gappy[::3, :5], gappy[:, 7] = np.nan, np.inf
    found, scores = detector.detect(gappy, threshold=0), detector.frame_scores(gappy)["video"]
    assert found["score"].between(0, 1).all() and (found["start"] >= 0).all() and (found["end"] <= n_steps / 5).all()
    assert scores.shape == (n_steps, 4) and ((scores >= 0) & (scores <= 1)).all(axis=None)


def test_a_video_keeps_its_own_clock(tmp_path, detector, values):
    np.save(tmp_path / "a.npy", values.repeat(2, axis=0))
    (tmp_path / "a.json").write_text('{"rate": 10, "offset": 100}')
    expected = detector.detect(values)[["start", "end"]] + 100
    pd.testing.assert_frame_equal(detector.detect(tmp_path)[["start", "end"]], expected, atol=0.01)


def test_messages_name_the_file(tmp_path, detector):
    np.save(tmp_path / "wide.npy", np.zeros((50, 30)))
    with pytest.raises(InputError, match=r"wide.npy has the shape \(50, 30\), but 24 channels"):
        detector.detect(tmp_path)
    with pytest.raises(InputError, match="wide.npy has no known rate"):
        FeatureSet.open(tmp_path, channels=30)
    np.savez(tmp_path / "wide.npz", np.zeros((50, 30)))
    with pytest.raises(InputError, match="same name"):
        detector.detect(tmp_path)


@pytest.mark.parametrize("name", ["float16.npy", "a.npz", "a.pt", "pandas.csv", "a.h5"])
def test_a_set_larger_than_memory_is_parsed_once_and_then_mapped(tmp_path, values, name):
    WRITERS[name](tmp_path / name, values)
    np.save(tmp_path / "other.npy", values[:99])
    features = FeatureSet.open(tmp_path, 5, memory=0)
    if not name.endswith(".npy"):
        (tmp_path / name).unlink()
    assert not features.in_memory and all(isinstance(video.values, np.memmap) for video in features.values())
    np.testing.assert_allclose(max((video.values for video in features.values()), key=len), values, atol=0.01)


def timed(values, rate, **counters):
    steps = np.arange(len(values))
    table = pd.DataFrame(values).add_prefix("f")
    return pd.concat(
        [pd.DataFrame({name: np.round(steps * unit / rate, 3) for name, unit in counters.items()}), table], axis=1
    )


@pytest.mark.parametrize("counters", [{"time": 1}, {"frame_idx": 30, "time_ms": 1000}, {"Time (s)": 1, "sample": 30}])
def test_a_time_column_is_the_clock(tmp_path, detector, values, counters):
    timed(values.repeat(6, axis=0), 30, **counters).to_csv(tmp_path / "a.csv", index=False)
    found, expected = (detector.detect(given)[["start", "end"]].to_numpy() for given in (tmp_path, values))
    # The column is rounded, so two anchors that all but tie may change places. That moves an end by under a step.
    assert np.quantile(abs(found - expected), 0.8) < 0.02 and abs(found - expected).max() < 0.2
    with pytest.raises(InputError, match="gives 30 steps a second, and not 5"):
        detector.detect(tmp_path, rate=5)


@pytest.mark.parametrize("counters", [{"time": 1}, {"frame": 5}])
def test_missing_rows_are_missing_values(tmp_path, values, counters):
    timed(values, 5, **counters).drop(range(20, 35))[10:].to_csv(tmp_path / "a.csv", index=False)
    features, expected = FeatureSet.open(tmp_path, 5)["a"], values.copy()
    expected[20:35] = np.nan
    np.testing.assert_allclose(features.values, expected[10:], rtol=1e-6)
    assert (features.clock.rate, features.clock.offset, features.duration) == (5, 2, 60)


def test_whole_numbers_with_no_unit_must_agree_with_the_run(tmp_path, detector, values):
    timed(values, 5, timestamp=1000).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="time_ms"):
        detector.detect(tmp_path)
    with pytest.raises(InputError, match="time_ms"):
        FeatureSet.open(tmp_path)
    dated = timed(values, 5, timestamp=1000)
    dated.assign(timestamp=dated["timestamp"].astype(int) + 1_700_000_000_000).to_csv(tmp_path / "a.csv", index=False)
    assert FeatureSet.open(tmp_path).durations() == {"a": pytest.approx(60)}


def test_the_answer_is_no_feature(tcm, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.random(40), "y": random.random(40), "Dig": np.arange(40) // 10 % 2})
    (tmp_path / "tracks").mkdir()
    table.to_csv(tmp_path / "tracks/a.csv")
    said = tcm(
        "train", tmp_path / "tracks", tmp_path / "tracks", "--rate", 2, "--fps", 2, "--out", tmp_path / "run", *QUICK
    )
    detector = Detector.load(tmp_path / "run")
    assert "give the answer away" in said.err and detector.config["columns"] == ["x", "y"]
    with_answer = detector.detect(tmp_path / "tracks", threshold=0)
    table.drop(columns="Dig").to_csv(tmp_path / "tracks/a.csv")
    assert len(with_answer) and with_answer.equals(detector.detect(tmp_path / "tracks", threshold=0))


def test_check_names_every_feature_file_that_is_wrong(tcm, tmp_path):
    files = {
        "a.csv": "x,y\n1,2\n2,1",
        "b.csv": "y,x\n1,3\n2,1",
        "c.csv": "x,y\n1,2\n1,oops",
        "d.csv": "x,y,z\n1,2,3\n4,5,1",
    }
    for name, text in (files | {"e.csv": "x,y\n4,2\n2,1", "f.h5": "junk"}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "labels.csv").write_text("video,label,start,end\n" + "".join(f"{name},x,0,0.1\n" for name in "abcde"))
    problems = json.loads(tcm("check", tmp_path / "labels.csv", tmp_path, "--rate", 5, "--json", fails=True).out)[
        "problems"
    ]
    assert sorted(Path(item["where"]).name for item in problems if item["fatal"]) == ["b.csv", "c.csv", "d.csv", "f.h5"]
    assert "x usually lasts 0.1 s, less than a step of 0.2 s" in problems[-1]["message"]


@pytest.mark.parametrize(
    "text", ["Trial 3,\n,\nx,y\n1,2\n3,4\n", "x,y\n-,-\n1,2\n3,4\n", "x,y,\n1,2,\n3,4,\n", "frame;x;y\n0;1;2\n1;3;4\n"]
)
def test_titles_units_and_stray_delimiters(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert FeatureSet.open(tmp_path, rate=1)["a"].values.tolist() == [[1, 2], [3, 4]]


def test_columns_in_another_order_are_refused(tcm, tmp_path):
    (tmp_path / "labels.csv").write_text("video,label,start,end,split\na,walk,1,3,train\n")
    (tmp_path / "a.csv").write_text("x,y\n" + "1,2\n3,5\n" * 2)
    (tmp_path / "b.csv").write_text("Y,X\n" + "2,1\n5,3\n" * 2)
    with pytest.raises(InputError, match="b.csv has its columns in another order"):
        FeatureSet.open(tmp_path, rate=1)
    tcm("train", tmp_path, tmp_path / "labels.csv", "--rate", 1, "--out", tmp_path / "run", *QUICK)
    said = tcm("detect", tmp_path / "run", tmp_path / "b.csv", "--out", tmp_path / "found.json", fails=True)
    assert "another order than expected: x, y" in said.err
