"`--with`: two inputs of each recording, each of which shows only some of the classes."

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, SMALL_DETECTOR, sets

import tcm as package
from tcm.generated import generate_chases, render_videos
from tcm.io.result_files import read_results
from tcm.io.video import frames_at, read_header, write_video


@pytest.fixture(scope="module")
def sensors(tmp_path_factory):
    "`high/` shows one class at 10 steps a second, and `low/` the other at 4. Each carries its clock."
    folder, random, rows = tmp_path_factory.mktemp("sensors"), np.random.default_rng(0), []
    for number in range(8):
        starts, video = np.arange(2, 56, 6) + random.uniform(0, 2, 9), f"v{number}"
        own = [(video, random.choice(["high", "low"]), start, start + random.uniform(2, 3.5)) for start in starts]
        rows += [(*row, "test" if number > 4 else "train") for row in own]
        for name, rate in {"high": 10, "low": 4}.items():
            times = np.arange(60 * rate) / rate
            shown = sum((start < times) & (times < end) for _, label, start, end in own if label == name)
            table = pd.DataFrame(random.normal(size=(len(times), 3)) + 3 * np.reshape(shown, (-1, 1)), columns=[*"abc"])
            (folder / name).mkdir(exist_ok=True)
            table.assign(time_s=times).to_csv(folder / name / f"{video}.csv", index=False)
    pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"]).to_csv(folder / "labels.csv", index=False)
    settings = {"with_inputs": folder / "low", "epochs": 3} | SMALL_DETECTOR
    package.train_detector(folder / "high", folder / "labels.csv", folder / "run", **settings)
    return folder


def test_each_input_adds_what_it_shows(sensors):
    alone = package.evaluate(sensors / "run", sensors / "high")
    both = package.evaluate(sensors / "run", sensors / "high", with_inputs=[sensors / "low"])
    assert alone["ap_by_class"]["low"] < 40 and "input 2 is not given" in alone["notes"][0]
    assert min(both["ap_by_class"].values()) > 80 and both["agreement"]["f1"] > 85 and not both["notes"]


def test_what_is_missing_is_said_and_the_rest_serve(tcm, sensors, tmp_path):
    high, low = (shutil.copytree(sensors / name, tmp_path / name) for name in ("high", "low"))
    (low / "v5.csv").unlink(), (high / "v6.csv").unlink()
    table = pd.read_csv(high / "v7.csv")
    table.loc[200:399, [*"abc"]] = np.nan
    table.to_csv(high / "v7.csv", index=False)
    pd.read_csv(low / "v0.csv")[:200].to_csv(low / "v0.csv", index=False)
    said = tcm("detect", sensors / "run", high, "--with", low, "--out", tmp_path / "found.csv", fails=True).err
    assert "v0 differ in length: 60.0 s and 50.0 s" in said and "v7 (input 1 is missing from 20 to 40 s)" in said
    found, records = (results := read_results(tmp_path / "found.csv")).found, results.records
    assert [records[name].lacking for name in ("v4", "v5", "v6")] == [
        "",
        "input 2 is not given",
        "input 1 is not given",
    ]
    assert records["v0"].status == "failed" and records["v7"].watched.tolist() == [[0, 60]]
    truth = pd.read_csv(sensors / "labels.csv")
    for rows in ("video == 'v5' and label == 'high'", "video in ['v6', 'v7'] and label == 'low'"):
        assert len(found.query(rows)) == len(truth.query(rows))
    twice = tcm("detect", sensors / "run", high, "--with", low, "--with", low, "--out", tmp_path / "a.csv", fails=True)
    assert "trained with 1 --with" in twice.err

    words = ["train", high, sensors / "labels.csv", "--with", low, "--out", tmp_path / "run", *QUICK]
    assert "v0 differ in length" in tcm(*words, fails=True).err and not (tmp_path / "run").exists()
    (low / "v0.csv").unlink()
    assert "no file for v0, v5" in tcm(*words).err


@pytest.mark.slow
def test_all_inputs_share_a_split_and_are_cross_validated(tcm, sensors, tmp_path):
    pd.read_csv(sensors / "labels.csv").drop(columns="split").to_csv(tmp_path / "labels.csv", index=False)
    words = ["train", sensors / "high", tmp_path / "labels.csv", "--with", sensors / "low", "--out"]
    tcm(*words, tmp_path / "run", *QUICK)
    first, second = (pd.read_csv(path)[["video", "split"]] for path in sorted(tmp_path.glob("run/**/labels.csv")))
    assert first.equals(second) and set(first["split"]) == {"train", "test"}
    tcm(*words, tmp_path / "folds", "--folds", 2, *sets(**SMALL_DETECTOR, epochs=2))
    assert min(package.evaluate(tmp_path / "folds", sensors / "high")["ap_by_class"].values()) > 60


@pytest.mark.slow
def test_tracks_take_the_videos_clock(tcm, tmp_path):
    render_videos(tmp_path, {"train": 2, "test": 1}, seconds=12)
    (tmp_path / "tracks").mkdir()
    for video in tmp_path.glob("videos/*"):
        rate = read_header(video).frame_rate
        np.save(tmp_path / f"tracks/{video.stem}.npy", frames_at(video, np.arange(0, 12, 1 / rate), 2)[:, 0, :, 0] / 9)
    words = [tmp_path / "videos", tmp_path / "labels.csv", "--with", tmp_path / "tracks", "--out", tmp_path / "run"]
    assert '"map"' in tcm("train", *words, "--encoder", "learn", "--score", *QUICK).out
    assert package.Detector.load(tmp_path / "run").companions[0].frontend.layout.clock.rate == rate


@pytest.mark.slow
def test_a_video_backs_the_subjects_of_tracks(tcm, tmp_path):
    generate_chases(tmp_path, {"train": 2, "test": 1}, seconds=30)
    for number, path in enumerate(tmp_path.glob("tracks/*")):
        noise = np.random.default_rng(number).integers(255, size=(300, 32, 32, 3), dtype=np.uint8)
        write_video(tmp_path / f"videos/{path.stem}.mp4", noise, 10)
    inputs = [tmp_path / "videos", "--with", tmp_path / "tracks"]
    tcm("train", *inputs, tmp_path / "labels.csv", "--out", tmp_path / "run", "--encoder", "learn", "--score", *QUICK)
    tcm("detect", tmp_path / "run", *inputs, "--out", tmp_path / "found.csv")
    assert set(package.summarise(tmp_path / "found.csv")["subject"]) == {"White", "Black"}
    assert (
        "tells its subjects" in tcm("detect", tmp_path / "run", inputs[0], "--out", tmp_path / "a.csv", fails=True).err
    )
