"Feature files of every kind, through a trained run."

import json
import os
import pickle
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, SMALL_DETECTOR
from torch.utils.data import DataLoader

from tcm.core.errors import InputError
from tcm.features import Clock, Features
from tcm.inference.detector import Detector
from tcm.io.dataset import check
from tcm.io.feature_files import FeatureSet, Source, fixed_rate
from tcm.io.inputs import find_inputs
from tcm.train.detector import detector_learner, train_detector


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
    with pytest.raises(InputError, match=r"wide.npy: it has the shape \(50, 30\), but 24 channels"):
        detector.detect(tmp_path)
    with pytest.raises(InputError, match="wide.npy: it has no known rate"):
        FeatureSet.open(tmp_path, channels=30)
    np.savez(tmp_path / "wide.npz", np.zeros((50, 30)))
    with pytest.raises(InputError, match="same name"):
        detector.detect(tmp_path)


@pytest.mark.parametrize("name", ["float16.npy", "unit_axes.npy", "a.npz", "a.pt", "pandas.csv", "a.h5"])
def test_a_set_larger_than_memory_is_parsed_once_and_then_mapped(tmp_path, values, name):
    WRITERS[name](tmp_path / name, values)
    np.save(tmp_path / "other.npy", values[:99])
    features = FeatureSet.open(tmp_path, 5, memory=0)
    if not name.endswith(".npy"):
        (tmp_path / name).unlink()
    assert not features.in_memory and all(isinstance(video.values, np.memmap) for video in features.values())
    mapped = max((video.values for video in features.values()), key=len)
    np.testing.assert_allclose(mapped, values, atol=0.01)
    assert (Path(mapped.filename).name == name) == name.endswith(".npy")  # which is never copied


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
    assert "give the answer away" in said.err and detector.frontend.layout.columns == ["x", "y"]
    with_answer = detector.detect(tmp_path / "tracks", threshold=0)
    table.drop(columns="Dig").to_csv(tmp_path / "tracks/a.csv")
    assert len(with_answer) and with_answer.equals(detector.detect(tmp_path / "tracks", threshold=0))


def test_check_names_every_feature_file_that_is_wrong(tcm, tmp_path):
    files = {
        "a.csv": "x,y\n1,2\n2,1",
        "b.csv": "y,z\n1,3\n2,1",
        "c.csv": "x,y\n1,2\n1,oops",
        "d.csv": "1,2,3\n4,5,1",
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


def test_named_columns_are_matched_by_name(tmp_path, caplog):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["speed", "angle", "area"])
    labels = pd.DataFrame({"video": ["a"], "label": "walk", "start": 5, "end": 15, "split": "train"})
    detector = train_detector({"a": table}, labels, tmp_path, rate=1, epochs=1, updates_per_epoch=2, **SMALL_DETECTOR)
    expected = detector.frame_scores(table.to_numpy())["video"]
    assert "taken to be speed, angle, area, in that order" in caplog.text
    shuffled = table.assign(light=7.5)[["area", "light", "speed", "angle"]].rename(columns=str.upper)
    np.testing.assert_allclose(detector.frame_scores(shuffled)["video"], expected, atol=1e-6)
    assert "light is not in the run" in caplog.text
    with pytest.raises(InputError, match="lacks the column speed,"):
        detector.detect(table.set_axis(["angle", "area", "light"], axis=1))


def test_files_of_one_set_are_lined_up_even_where_a_name_comes_twice(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,x\n1,2,3\n4,5,6\n")
    (tmp_path / "b.csv").write_text("Y,X,X\n2,1,3\n5,4,6\n")
    assert FeatureSet.open(tmp_path, rate=1, memory=0)["b"].values.tolist() == [[1, 2, 3], [4, 5, 6]]


def two_people():
    "80 frames, of which 30 have a second row."
    frames = np.r_[0:80, 20:50]
    rows = pd.DataFrame({"n": frames, "person": np.arange(110) // 80})
    rows[["x", "y"]] = np.random.default_rng(0).random((110, 2))
    return rows.sort_values(["n", "person"])


LAYOUTS = {
    "no header": lambda rows: rows.to_csv(header=False, index=False),
    "no identities": lambda rows: rows.drop(columns="person").to_csv(header=False, index=False),
    "person by person": lambda rows: rows.sort_index().iloc[:, [1, 0, 2, 3]].to_csv(header=False, index=False),
    "unknown names, after a row number": lambda rows: rows.reset_index(drop=True).to_csv(),
    "seconds": lambda rows: rows.assign(n=(rows["n"] / 30).round(2)).to_csv(header=False, index=False),
    "pictures": lambda rows: rows.assign(n=rows["n"].map("img_{}.jpg".format)).to_csv(index=False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_rows_for_a_frame_are_refused(tmp_path, layout):
    (tmp_path / "a.csv").write_text(LAYOUTS[layout](two_people()))
    with pytest.raises(InputError, match="a.csv: row .* comes twice"):
        FeatureSet.open(tmp_path, rate=10)


def test_an_unnamed_frame_column_may_skip_frames(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{frame},{frame % 7}.5\n" for frame in np.r_[0:20, 30:40]))
    expected = np.arange(40) % 7 + 0.5
    expected[20:30] = np.nan
    np.testing.assert_equal(FeatureSet.open(tmp_path, rate=10)["a"].values[:, 0], expected)


def test_data_that_goes_unused_is_named_and_nothing_else(tcm, tmp_path, run, values):
    binary, numbers = bytes(range(256)), b"0.25\t17.5\n" * 20
    data = {"b.h264": binary, "c.mat": binary, "d.slp": binary, "e.tif": binary, "f.tsv": numbers}
    data["g.json"] = json.dumps([{"x": n, "y": 0.5} for n in range(20)]).encode()
    others = {
        "labels.csv": b"video,label,start,end\na,rise,1,3\n",
        "found.videos.csv": b"video,status,seconds\na,ok,60\n",
        "a.json": b'{"rate": 5}',
        "audacity.txt": b"1.0\t2.0\trise\n" * 20,
        "README": b"Filmed in pen 2.",
        "animals.xlsx": binary,
        "arena.png": binary,
        "aDLC_resnet50_pensJan1shuffle1_1000_meta.pickle": binary,
    }
    folder = tmp_path / "inputs"
    (folder / "h").mkdir(parents=True)
    for name, content in (data | others | {f"h/{n}.jpg": binary for n in range(3)}).items():
        (folder / name).write_bytes(content)
    with pytest.raises(InputError, match="left out b.h264, .* not a format that tcm reads"):
        find_inputs(folder)
    np.savez(folder / "a.npz", features=values, pupil=values[:, 0])
    named = f"left out {', '.join(data)}, the pictures in {folder / 'h'}: not a format that tcm reads"
    for arguments in (["check", folder / "labels.csv", folder], ["detect", run, folder, "--out", tmp_path / "x.csv"]):
        said = " ".join(" ".join(tcm(*arguments)[1:]).split())
        assert named in said and "and not pupil" in said
    assert list(find_inputs([folder / "a.npz", folder / "found.videos.csv"])) == ["a"]
    with pytest.raises(InputError, match="c.mat: it is not a format that tcm reads"):
        FeatureSet.open(folder / "c.mat", rate=5)


def test_check_gives_the_share_of_missing_values_once():
    inputs = {"a": np.ones((100, 4)), "b": np.zeros((300, 4))}
    labels = pd.DataFrame({"video": ["a", "b"], "label": "walk", "start": [5, 5], "end": [19, 59]})
    inputs["a"][0, 0] = np.nan
    assert not any("missing" in problem["message"] for problem in check(labels, inputs, rate=5)["problems"])
    inputs["b"][:, :2] = np.nan
    said = [problem["message"] for problem in check(labels, inputs, rate=5)["problems"]]
    assert [text for text in said if "missing" in text] == ["38% of their values are missing. b lacks the most, 50%."]


def test_transformed_features_keep_what_was_not_seen():
    given = Features(np.ones((300, 4)), Clock(5), missing=[[10, 25]], still=[[30, 50]])
    features = FeatureSet(find_inputs({"a": given}), fixed_rate(None))
    halved = features.transformed(lambda own: Features(own.values[::2], Clock(2.5)))["a"]
    assert (len(halved.values), halved.missing, halved.still) == (150, [[10, 25]], [[30, 50]])


def test_a_spawned_worker_makes_the_same_batches(generated, monkeypatch):
    monkeypatch.setattr("tcm.io.inputs.FeatureSet", partial(FeatureSet, memory=0))
    learn = detector_learner(generated / "features", generated / "labels.csv", rate=5, updates_per_epoch=2)
    batches = learn.dls.train.dataset
    assert batches.workers
    spawned = list(DataLoader(batches, batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    torch.testing.assert_close(spawned, [batches[0], batches[1]])


@pytest.mark.parametrize("column, name", [("landmark", lambda n: n % 5), ("track", lambda n: "ab"[n // 20])])
def test_long_tables_with_no_clock_are_refused(tmp_path, column, name):
    (tmp_path / "a.csv").write_text(f"{column},x\n" + "".join(f"{name(n)},{n * n % 37}.5\n" for n in range(40)))
    with pytest.raises(InputError, match=f"its {column} column has"):
        Source(tmp_path / "a.csv").read()


def test_rows_that_are_mostly_text_are_not_headers(tmp_path):
    (tmp_path / "a.csv").write_text("site,sex,x\n" + "".join(f"north,f,{n * n}\n" for n in range(30)))
    stored = Source(tmp_path / "a.csv").read()
    assert stored.columns == ["x"] and stored.values.ravel().tolist() == [n * n for n in range(30)]
