"Videos that were labelled in part: with marks, and without."

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, SMALL_DETECTOR

from tcm.core.errors import InputError
from tcm.generated import ACTIONS, generate_features, render_videos
from tcm.inference.evaluate import evaluate
from tcm.inference.summarise import summarise
from tcm.io.dataset import check
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.labels.unmarked import find_doubts
from tcm.io.labels.watched import marked_spans
from tcm.io.results import Record, Results
from tcm.metrics.frames import paint
from tcm.train.detector import detector_learner, train_detector

BRIEF = SMALL_DETECTOR | {"rate": 5, "epochs": 1, "updates_per_epoch": 5}


def until(labels, seconds, videos):
    "As if labelling had stopped there."
    limit = np.where(labels["video"].isin(videos), seconds, np.inf)
    return labels.assign(end=np.minimum(labels["end"], limit))[labels["start"] < limit]


def marks(label, videos, start, end):
    return pd.DataFrame({"video": videos, "label": label, "start": start, "end": end})


@pytest.fixture
def study(tmp_path):
    labels = generate_features(tmp_path, {"train": 3, "val": 1, "test": 1}, seconds=200)
    return {path.stem: np.load(path) for path in sorted((tmp_path / "features").glob("*.npy"))}, labels


@pytest.mark.parametrize("mark", [("[watched]", 0, 80), ("[Ignore]", 80, np.nan)])
def test_marks_give_the_very_run_that_cut_files_give(study, tmp_path, mark):
    (arrays, labels), partial = study, ["train00", "train01", "val00", "test00"]
    labels, cut = until(labels, 80, partial), arrays | {name: arrays[name][:400].copy() for name in partial}
    expected = train_detector(cut, labels, tmp_path / "cut", **BRIEF)
    for name in partial[:3]:
        arrays[name][400:] = 1e6  # which would show in any statistic
    marked = train_detector(arrays, pd.concat([labels, marks(mark[0], partial, *mark[1:])]), tmp_path / "run", **BRIEF)
    torch.testing.assert_close(marked.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)
    assert (marked.framing, marked.threshold, marked.ethogram) == (
        expected.framing,
        expected.threshold,
        expected.ethogram,
    )
    assert evaluate(tmp_path / "run", arrays)["agreement"]["seconds"] == 80


def test_every_score_keeps_to_what_was_watched():
    labels = pd.concat([marks("dig", ["a"], 2, 4), marks("[ignore]", ["a"], 5, 8)]).assign(split="test")
    found = pd.concat([marks("dig", ["a"], 2, 4).assign(score=0.5), marks("dig", ["a"], 4.9, 8).assign(score=0.9)])
    frames = {"a": pd.DataFrame({"dig": [0, 0, 0.5, 0.5, 0, 0.9, 0.9, 0.9, 0, 0]}, index=np.arange(10) + 0.5)}
    assert (
        evaluate(labels, found)["precision"] == evaluate(labels, found)["map"] == evaluate(labels, frames)["map"] == 100
    )
    assert evaluate(labels[:1], found)["map"] == 50


def asks(said):
    return all(answer in said for answer in ("[watched] row", "--watched all", "--watched labelled"))


def test_training_leaves_out_a_doubtful_stretch_that_is_not_scored(tcm, study, tmp_path):
    until(study[1], 80, ["train00", "train01"]).to_csv(sheet := tmp_path / "partial.csv", index=False)
    run, inputs = tmp_path / "run", tmp_path / "features"
    said = tcm("train", inputs, sheet, "--out", run, "--rate", 5, *QUICK).err
    assert "train00 from" in said and asks(said)
    watched = marked_spans(read_labels(run / "labels.csv").table)
    assert list(watched) == ["train00", "train01"] and all(70 < spans[0, 1] <= 80 for spans in watched.values())
    assert evaluate(run, inputs)["agreement"]["seconds"] == 200
    assert asks(tcm("evaluate", run, inputs, "--split", "train", fails=True).err)
    assert evaluate(run, inputs, "train", options=LabelOptions(watched="all"))["agreement"]["seconds"] == 600
    assert "minutes were watched" in tcm("check", sheet, inputs, "--rate", 5, "--out", tmp_path / "read.csv").out
    assert "[ignore]" not in (tmp_path / "read.csv").read_text()
    assert asks(tcm("train", inputs, sheet, "--out", tmp_path / "a", "--rate", 5, "--folds", 2, fails=True).err)


def test_a_doubt_about_a_test_video_is_asked_once_and_before_any_work(tcm, study, tmp_path):
    until(study[1], 80, ["train00", "test00"]).to_csv(sheet := tmp_path / "partial.csv", index=False)
    arguments = ("train", tmp_path / "features", sheet, "--rate", 5, *QUICK, "--out")
    said = tcm(*arguments, tmp_path / "run", "--score", fails=True).err
    assert "test00 from" in said and asks(said) and not (tmp_path / "run").exists()
    last_end = pd.read_csv(sheet).query("video == 'test00'")["end"].max()
    tcm(*arguments, tmp_path / "run")
    assert asks(tcm("evaluate", tmp_path / "run", tmp_path / "features", fails=True).err)
    assert "test00" not in marked_spans(read_labels(tmp_path / "run/labels.csv").table)
    for answer, seconds in {"all": 200, "labelled": last_end}.items():
        tcm(*arguments, tmp_path / answer, "--watched", answer)
        for run, options in [(answer, None), ("run", LabelOptions(watched=answer))]:
            result = evaluate(tmp_path / run, tmp_path / "features", options=options)
            assert result["agreement"]["seconds"] == pytest.approx(seconds)


def test_other_labels_and_older_runs_ask_when_they_are_scored(tcm, run, study, tmp_path):
    labels = until(study[1], 80, ["test00"])
    labels.to_csv(sheet := tmp_path / "partial.csv", index=False)
    assert asks(tcm("report", run, tmp_path / "features", sheet, "--out", tmp_path / "a.html", fails=True).err)
    older = shutil.copytree(run, tmp_path / "older")
    config = json.loads((older / "config.json").read_text())
    del config["doubts"]  # as before format version 3
    (older / "config.json").write_text(json.dumps(config))
    shutil.copy(sheet, older / "labels.csv")
    assert asks(tcm("evaluate", older, tmp_path / "features", fails=True).err)
    assert evaluate(older, tmp_path / "features", options=LabelOptions(watched="all"))["agreement"]["seconds"] == 200


def test_more_false_alarms_never_raise_a_score():
    truth = marks("dig", "a", starts := 10.0 * np.arange(30), starts + 2).assign(split="test")
    for count in (15, 30, 60):
        alarms = marks("dig", "a", late := 300 + 20.0 * np.arange(count), late + 2).assign(score=0.9)
        result = evaluate(truth, pd.concat([truth.assign(score=0.5), alarms]))
        assert [result["map"], result["precision"]] == pytest.approx([100 * 30 / (30 + count)] * 2)


def test_files_of_results_ask_too(study):
    whole, labels = study[1].query("split == 'test'"), until(study[1], 80, ["test00"])
    frames = {"test00": pd.DataFrame(paint(whole, times := np.arange(0.1, 200, 0.2), ACTIONS), times, ACTIONS)}
    recorded = Results(whole.assign(score=0.9), {"test00": Record(status="ok", seconds=200)}).table()
    both = pd.concat([whole.assign(rater="first"), labels.assign(rater="second")])
    cases = [(labels, recorded, (), None, "precision", 100), (labels, frames, (), None, "map", 100)]
    cases += [(both, both, "first", "second", "kappa", 1), (both, both, "second", "first", "kappa", 1)]
    for truth, results, rater, against, score, perfect in cases:
        with pytest.raises(InputError, match="--watched labelled"):
            evaluate(truth, results, options=LabelOptions(rater=rater), against=against)
        labelled, everything = (
            evaluate(truth, results, options=LabelOptions(rater=rater, watched=answer), against=against)[score]
            for answer in ("labelled", "all")
        )
        assert labelled == pytest.approx(perfect) and everything < 0.8 * perfect


def test_totals_do_not_erase_a_treatment_effect():
    "Three of six videos stop behaving at 195 s."
    labels = pd.concat([marks("dig", video, starts := 10.0 * np.arange(60), starts + 5) for video in "abcdef"])
    labels, arrays = until(labels, 195, list("abc")), {video: np.ones((600, 3)) for video in "abcdef"}
    with pytest.raises(InputError, match="a from 195 s to 600 s.*--watched all"):
        summarise(labels, arrays, rate=1, time_axis=0)
    for answer, counts in {"all": [20, 0, 0], "labelled": [20]}.items():
        table = summarise(labels, arrays, bin_seconds=200, rate=1, options=LabelOptions(watched=answer), time_axis=0)
        assert table.query("video == 'a'")["count"].tolist() == counts


def test_a_watched_row_says_that_nothing_happened(study):
    (arrays, labels), quiet = study, ["train00", "train01"]
    labels = pd.concat([until(labels, 80, quiet), marks("[watched]", quiet, np.nan, np.nan)])
    result = check(labels, arrays, rate=5)
    assert result["problems"] == [] and result["watched_seconds"] == result["seconds"] == 1000


def test_labels_that_all_stop_early_name_both_readings(study):
    arrays, labels = study[0], until(study[1], 60, list(study[0]))
    with pytest.raises(InputError, match=r"unit of time is wrong.*\[watched\]"):
        detector_learner(arrays, labels, **BRIEF)
    assert check(pd.concat([labels, marks("[watched]", list(arrays), 0, 60)]), arrays, rate=5)["problems"] == []


def test_faulty_marks(read):
    labels = read("video,label,start,end\na,[watched],0,10\na,dig,2,4\na,dig,20,24\n")
    assert len(labels.segments) == 1 and "row 4" in labels.problems[0].where and "outside" in labels.problems[0].message
    with pytest.raises(InputError, match="row 2: a mark must end after it starts"):
        read("video,label,start,end\na,[watched],10,0\na,dig,2,4\n").settle()


def test_two_per_frame_tables_of_one_video(tmp_path):
    for name, first in {"b early": 0, "a late": 20}.items():
        times = first + np.arange(20) / 2
        table = pd.DataFrame({"video": "pen", "time": times, "dig": (times % 10 >= 8).astype(int)})
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    labels = read_labels(tmp_path).settle()
    assert sorted(labels.segments["start"]) == [8, 28] and labels.covered == {"pen": 30}
    assert marked_spans(labels.table)["pen"].tolist() == [[0, 10], [20, np.inf]]


def test_only_the_watched_part_of_a_video_is_decoded(tmp_path):
    labels = until(render_videos(tmp_path, {"train": 1}, seconds=150), 30, ["train00"])
    labels = pd.concat([labels, marks("[watched]", ["train00"], 0, 30)])
    learn = detector_learner(tmp_path / "videos", labels, encoder="learn", frame_size=32, crop="full", rate=5)
    assert 30 <= learn.dataset.inputs.durations()["train00"] < 100
    assert learn.dls.train.dataset.placer.features.durations() == {"train00/0": 30}


BENCHMARKS = ["activitynet/anet_anno_action", "charades/charades", "multithumos/multithumos", "tsu/smarthome_CS_51"]


@pytest.mark.parametrize("name", [*BENCHMARKS, "thumos14/thumos14"])
def test_the_benchmarks_are_complete(real_data, name):
    labels = read_labels(real_data / "annotations" / f"{name}.json")
    labels.table["split"] = ""
    assert find_doubts(labels, labels.durations) == []


@pytest.mark.parametrize("name, inputs, rate", [("falls", "videos", None), ("gtea", "features", 15)])
@pytest.mark.slow
def test_sparse_and_dense_sets_are_complete(real_data, name, inputs, rate):
    result = check(real_data / name / "labels.csv", real_data / name / inputs, rate)
    assert result["watched_seconds"] == pytest.approx(result["seconds"])


def test_the_rodents_are_watched_for_eight_minutes_each(real_data):
    result = check(real_data / "rodents/labels.csv", real_data / "rodents/features", 5)
    assert result["watched_seconds"] == pytest.approx(29 * 480, rel=0.001)
