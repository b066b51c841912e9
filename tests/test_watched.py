"Videos that were labelled in part: with marks, and without."

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, SMALL_DETECTOR

from tcm.core.errors import InputError
from tcm.generated import ACTIONS, generate_features, render_videos
from tcm.inference.evaluate import evaluate
from tcm.io.dataset import check
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.labels.unmarked import mark_unlabelled
from tcm.io.labels.watched import marked_spans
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


def test_stretches_that_nobody_marked_are_left_out_and_named(tcm, study, tmp_path):
    until(study[1], 80, ["train00", "train01", "test00"]).to_csv(sheet := tmp_path / "partial.csv", index=False)
    said = tcm("train", tmp_path / "features", sheet, "--out", tmp_path / "run", "--rate", 5, *QUICK).err
    assert "train00 from" in said and "[watched]" in said and "nothing happened" in said
    watched = marked_spans(read_labels(tmp_path / "run/labels.csv").table)
    assert list(watched) == ["train00", "train01"] and all(70 < spans[0, 1] <= 80 for spans in watched.values())
    scored = tcm("evaluate", tmp_path / "run", tmp_path / "features", "--json")
    assert "test00 from" in scored.err and json.loads(scored.out)["agreement"]["seconds"] <= 80
    assert "minutes were watched" in tcm("check", sheet, tmp_path / "features", "--rate", 5).out


def test_files_of_results_are_scored_on_the_labelled_part_too(study):
    whole, labels = study[1].query("split == 'test'"), until(study[1], 80, ["test00"])
    frames = {"test00": pd.DataFrame(paint(whole, times := np.arange(0.1, 200, 0.2), ACTIONS), times, ACTIONS)}
    assert evaluate(labels, whole.assign(score=0.9))["precision"] == evaluate(labels, frames)["map"] == 100
    both = pd.concat([whole.assign(rater="first"), labels.assign(rater="second")])
    for rater, against in [("first", "second"), ("second", "first")]:
        assert evaluate(both, both, options=LabelOptions(rater=rater), against=against)["kappa"] == pytest.approx(1)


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
    mark_unlabelled(labels, labels.durations)
    assert labels.marks.empty


@pytest.mark.parametrize(
    "name, inputs, rate", [("falls", "videos", None), ("gtea", "features", 15), ("rodents", "features", 5)]
)
def test_sparse_and_dense_sets_are_complete(real_data, name, inputs, rate):
    result = check(real_data / name / "labels.csv", real_data / name / inputs, rate)
    assert result["watched_seconds"] == pytest.approx(result["seconds"])
