"check, train, detect, evaluate and report on feature files."

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, SMALL_DETECTOR, sets

from tcm.inference.detector import Detector
from tcm.io.result_files import read_detections


@pytest.fixture
def data(generated, tmp_path):
    return shutil.copytree(generated, tmp_path / "data")


@pytest.fixture
def train(tcm, data):
    def run(name, *more, **options):
        return tcm(
            "train", data / "features", data / "labels.csv", "--out", data / name, "--rate", 5, *QUICK, *more, **options
        )

    return run


def change_labels(data, change):
    change(pd.read_csv(data / "labels.csv")).to_csv(data / "labels.csv", index=False)


def test_detect_and_evaluate(tcm, run, generated, tmp_path):
    said = tcm(
        "detect",
        run,
        generated / "features",
        "--out",
        tmp_path / "all.json",
        "--all",
        "--frame-scores",
        tmp_path / "frames",
    )
    assert "at 5 steps a second" in said.err
    result = tcm("evaluate", run, tmp_path / "all.json", "--json")
    segments = json.loads(result.out)
    assert (
        (segments["split"], segments["videos"]) == ("test", 2)
        and segments["map"] > 75
        and "10 other videos" in result.err
    )
    assert list(segments["map_by_tiou"]) == ["0.3", "0.4", "0.5", "0.6", "0.7"]
    assert json.loads(tcm("evaluate", generated / "labels.csv", tmp_path / "frames", "--json").out)["map"] > 90
    assert pd.read_csv(tmp_path / "frames/test00.csv")["time"].tolist() == pytest.approx(np.arange(300) / 5 + 0.1)

    tcm("detect", run, generated / "features", "--out", tmp_path / "short.csv")
    long, short = read_detections(tmp_path / "all.json"), read_detections(tmp_path / "short.csv")
    sure = long[long["score"] >= Detector.load(run).threshold]
    assert len(short.merge(sure, on=["video", "label", "score"])) == len(short) > 0.95 * len(sure)


def test_a_new_process_gives_the_same_detections_without_fastai(run, generated, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    code = "import sys; from tcm.inference.detector import Detector"
    code += "; print(Detector.load(sys.argv[1]).detect(sys.argv[2]).to_csv()); assert 'fastai' not in sys.modules"
    printed = subprocess.run(
        [sys.executable, "-c", code, moved, generated / "features"], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == Detector.load(run).detect(generated / "features").to_csv().strip()


def test_runs_repeat_and_owe_nothing_to_the_test_split(train, data):
    assert "Time: steps of" in train("first").err
    train("other_seed", "--seed", 1)
    np.save(data / "features/test00.npy", np.full((999, 24), 1e6))
    change_labels(data, lambda labels: labels.assign(end=labels["end"] + 9 * (labels["split"] == "test")))
    train("second")
    first, other, second = (
        (data / name / "model.safetensors").read_bytes() for name in ("first", "other_seed", "second")
    )
    assert first == second != other
    assert Detector.load(data / "first").threshold == Detector.load(data / "second").threshold


def test_no_split_column(tcm, train, data):
    change_labels(data, lambda labels: labels.drop(columns="split"))
    train("run")
    splits = pd.read_csv(data / "run/labels.csv").groupby("split")["video"].nunique()
    assert splits.to_dict() == {"test": 3, "train": 9}
    tcm("detect", data / "run", data / "features", "--out", data / "found.csv", "--all")
    assert "Give the run folder" in tcm("evaluate", data / "labels.csv", data / "found.csv", fails=True).err
    assert "on all 12 videos" in tcm("evaluate", data / "labels.csv", data / "found.csv", "--split", "all").out
    assert "on 3 test videos" in tcm("evaluate", data / "run", data / "found.csv").out
    assert "val split is empty" in tcm("evaluate", data / "run", data / "found.csv", "--split", "val", fails=True).err


def test_mistakes_stop_before_anything_is_written(train, data):
    assert "rate or the unit" in train("run", "--rate", 30, fails=True).err
    assert "rate or the unit" in train("run", "--rate", 1, fails=True).err
    assert "no setting named widht" in train("run", "--set", "widht=3", fails=True).err
    assert "width" in train("run", "--set", "width=wide", fails=True).err
    assert "rate is not a setting" in train("run", "--set", "rate=5", fails=True).err
    assert "ROLE=NAME" in train("run", "--column", "label", fails=True).err
    change_labels(data, lambda labels: labels.assign(split="test"))
    assert "No training video" in train("run", fails=True).err
    assert not (data / "run").exists()


def test_nothing_is_overwritten(tcm, train, data):
    train("run")
    assert "already holds a run" in train("run", fails=True).err
    assert "has other files" in train("features", "--resume", fails=True).err
    for kept in ("labels.csv", "run/config.json", "run/history.csv"):
        before = (data / kept).read_bytes()
        tcm("detect", data / "run", data / "features", "--out", data / kept, fails=True)
        assert (data / kept).read_bytes() == before


def test_check_lists_unmatched_names_and_every_problem(tcm, data):
    (data / "features/val01.npy").rename(data / "features/spare.npy")
    (data / "features/val00.npy").write_bytes(b"junk")
    change_labels(data, lambda labels: labels.assign(end=labels["end"].mask(labels.index == 0, -1)))
    found = json.loads(tcm("check", data / "labels.csv", data / "features", "--rate", 5, "--json", fails=True).out)
    problems = " ".join(f"{problem['where']}: {problem['message']}" for problem in found["problems"])
    assert all(
        part in problems for part in ("no file for val01", "no labels for spare", "val00.npy: cannot", "row 2: dropped")
    )
    assert (found["videos"], found["classes"]) == (11, 4)


def test_check_is_brief_and_needs_no_labels(tcm, data):
    inputs = ("check", "--inputs", data / "features", "--rate", 5, "--time-axis", 0)
    assert tcm(*inputs).out == "12 videos (12.0 minutes)\n\nProblems: none\n"
    rows = [f"train00,dig,{n / 4},{n / 4 + 0.2}" for n in range(158)]
    (data / "marked.csv").write_text("\n".join(["video,label,start,end", "train00,[watched],0,1.7", *rows]))
    printed = tcm("check", data / "marked.csv").out
    assert printed.count("outside the [watched]") == 1 and "and 148 more" in printed and "dig (7)" in printed
    (data / "features/val00.npy").write_bytes(b"junk")
    assert "val00.npy" in tcm(*inputs, fails=True).err
    assert "Give labels" in tcm("check", fails=True).err


def test_classes_that_are_no_better_than_chance_are_named(tcm, tmp_path):
    (tmp_path / "labels.csv").write_text("video,label,start,end\na,dig,0,50\na,run,60,62\na,[watched],0,100\n")
    (tmp_path / "found.csv").write_text("video,label,start,end,score\na,dig,0,50,0.9\n")
    arguments = (tmp_path / "labels.csv", tmp_path / "found.csv", "--split", "all", "--protocol", "agreement")
    assert "No better than chance: run (1 of 2 classes)" in tcm("evaluate", *arguments).out


def test_a_batch_goes_on_past_a_bad_file(tcm, run, data):
    (data / "features/val00.npy").write_bytes(b"junk")
    assert "val00.npy" in tcm("detect", run, data / "features", "--out", data / "found.csv", fails=True).err
    assert read_detections(data / "found.csv")["video"].nunique() == 11


def test_reviewed_videos_and_absent_classes(tcm, tmp_path):
    labels = "video,label,start,end,split\na,x,0,5,test\na,missed,0,5,test\nquiet,,,,test\nb,untested,0,5,train\n"
    (tmp_path / "labels.csv").write_text(labels)
    (tmp_path / "found.csv").write_text("video,label,start,end,score\nquiet,x,0,5,0.9\na.mp4,X,0,5,0.8\n")
    result = json.loads(tcm("evaluate", tmp_path / "labels.csv", tmp_path / "found.csv", "--json").out)
    assert result["ap_by_class"] == {"missed": 0, "x": 50} and result["classes_without_truth"] == ["untested"]


@pytest.mark.slow
def test_raw_tracks_with_gaps_overlaps_and_background(tcm, tmp_path):
    "Two actions at once, in pixels with NaNs, stored channels first, beside a video where nothing happens."
    random, rows = np.random.default_rng(0), ["video,label,start,end,split", "v0,,,,train"]
    for number in range(9):
        values, start = random.normal(500, 5, (6, 150 + 7 * number)), random.integers(10, 90)
        if number:
            values[:3, start : start + 30] += 40
            values[3:, start + 15 : start + 55] += 40
            split = "test" if number == 8 else "train"
            rows += [f"v{number},a,{start},{start + 30},{split}", f"v{number},b,{start + 15},{start + 55},{split}"]
        np.save(tmp_path / f"v{number}.npy", np.where(random.random(values.shape) < 0.2, np.nan, values))
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    tcm(
        "train",
        tmp_path,
        tmp_path / "labels.csv",
        "--out",
        tmp_path / "run",
        "--rate",
        1,
        "--epochs",
        4,
        *sets(**SMALL_DETECTOR),
    )
    detector = Detector.load(tmp_path / "run")
    found = detector.detect(tmp_path / "v8.npy")
    assert found["label"].tolist() == ["a", "b"] and detector.detect(tmp_path / "v0.npy").empty
    np.testing.assert_allclose(found[["start", "end"]], [[start, start + 30], [start + 15, start + 55]], atol=4)


def test_names_stay_text_in_every_output(tcm, train, data):
    names = {"belt": "<b>", "fall": "a --> b", "flash": "=1+1", "rise": "起きる $x^$"}
    change_labels(data, lambda labels: labels.assign(label=labels["label"].map(names)))
    train("run")
    for name in ("found.csv", "found.vtt"):
        tcm("detect", data / "run", data / "features/test00.npy", "--out", data / name, "--all")
    assert set(read_detections(data / "found.csv")["label"]) == set(names.values())
    assert ",=" not in (data / "found.csv").read_text("utf-8") + (data / "run/labels.csv").read_text("utf-8")
    subtitles = (data / "found.vtt").read_text("utf-8")
    assert "<" not in subtitles and subtitles.count("-->") == len(read_detections(data / "found.csv"))
    tcm("report", data / "run", data / "features", "--out", data / "report.html")
    page = (data / "report.html").read_text("utf-8")
    assert "<b>" not in page and "&lt;b&gt;" in page and "test01" in page and "Timeline of train" not in page


def test_outside_class_scores_and_proposals(tcm, run, generated, tmp_path):
    video = generated / "features/test00.npy"
    (tmp_path / "classes.json").write_text(json.dumps({"results": {"v_test00": [{"label": "belt", "score": 0.5}]}}))
    tcm("detect", run, video, "--out", tmp_path / "free.csv", "--all", "--proposals")
    tcm("detect", run, video, "--out", tmp_path / "named.csv", "--all", "--class-scores", tmp_path / "classes.json")
    free, named = read_detections(tmp_path / "free.csv"), read_detections(tmp_path / "named.csv")
    pd.testing.assert_frame_equal(named, free.assign(label="belt", score=free["score"] / 2), atol=1e-5)
    assert json.loads(tcm("evaluate", run, tmp_path / "free.csv", "--protocol", "ar-an", "--json").out)["auc"] > 15
