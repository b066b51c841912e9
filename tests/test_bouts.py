"The default list, its totals, and the labelling tools' files."

import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, SMALL_DETECTOR
from hypothesis import given
from hypothesis import strategies as st

from tcm.features import Clock
from tcm.inference.detector import Detector
from tcm.io.detections import write_detections
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.result_files import read_detections
from tcm.metrics.frames import paint
from tcm.recipe.bouts import find_bouts
from tcm.recipe.ethogram import find_ethogram
from tcm.train.detector import train_detector

COLUMNS = ["video", "label", "start", "end"]
guesses = st.lists(
    st.builds(
        lambda label, start, length, score: (label, start, min(60, start + length), score),
        st.sampled_from(["rest", "walk", "eat", "call"]),
        st.floats(0, 59),
        st.floats(0.1, 30),
        st.floats(0.004, 1),
    ),
    min_size=1,
    max_size=25,
)


def cycles(pause):
    "Resting, walking and eating take turns, and calls come only in walks."
    cycle = [("rest", 0, 10), ("walk", 10, 16), ("eat", 16, 20), ("call", 11, 12 + pause)]
    rows = [("pen", label, 20 * n + start, 20 * n + end - pause) for n in range(9) for label, start, end in cycle]
    return find_ethogram(pd.DataFrame(rows, columns=COLUMNS), {"pen": 180}, step=0.2)


ETHOGRAMS = {pause: cycles(pause) for pause in (0, 0.5, 3)}


@given(guesses, st.sampled_from(list(ETHOGRAMS)), st.booleans())
def test_bouts_keep_to_the_labels(rows, pause, strict):
    found = pd.DataFrame(rows, columns=["label", "start", "end", "score"])
    bouts = find_bouts(found, 60, ETHOGRAMS[pause], 0.3, 0.12, strict)
    assert ((bouts["start"] >= 0) & (bouts["start"] < bouts["end"]) & (bouts["end"] <= 60)).all()
    for first, second in itertools.combinations(bouts.itertuples(), 2):
        assert {first.label, second.label} == {"call", "walk"} or first.end <= second.start + 1e-9
    if strict:
        assert (bouts["score"] >= 0.3).all()
    elif pause == 0:
        assert paint(bouts, np.linspace(0.0137, 59.9871, 500), ["rest", "walk", "eat", "call"]).any(axis=1).all()


def test_a_run_covers_the_time_that_its_labels_cover(tmp_path):
    random, classes = np.random.default_rng(0), ["eat", "rest", "walk"]
    tables, arrays = [], {}
    for video in "abcd":
        edges = np.append(0, np.append(np.sort(random.choice(np.arange(3, 100, 3), 14, replace=False)), 100))
        labels = np.array(classes)[random.integers(1, 3, 15).cumsum() % 3]
        tables.append(pd.DataFrame({"video": video, "label": labels, "start": edges[:-1], "end": edges[1:]}))
        arrays[video] = random.normal(paint(tables[-1], Clock(5).centres(500), classes).repeat(4, axis=1), 1)
    labels = pd.concat(tables[:3]).assign(split="train")
    found = train_detector(arrays, labels, tmp_path, rate=5, epochs=2, **SMALL_DETECTOR).detect(arrays["d"])
    np.testing.assert_allclose([0, *found["end"]], [*found["start"], 100])
    assert (found["label"] != found["label"].shift()).all()
    times = Clock(5).centres(500)
    assert (paint(found, times, classes) == paint(tables[3], times, classes)).all(axis=1).mean() > 0.8


def test_totals_of_labels(tcm, tmp_path):
    rows = ["a,=dig,1,3", "a,=dig,8,12", "a,run,0,20", "a,[watched],0,15", "b,,,", "c,run,5,6"]
    (tmp_path / "labels.csv").write_text("\n".join(["video,label,start,end", *rows]))
    (tmp_path / "tracks").mkdir()
    for video, steps in {"a": 100, "b": 50, "c": 60, "unlabelled": 10}.items():
        np.save(tmp_path / f"tracks/{video}.npy", np.zeros((steps, 3)))
    arguments = ("summarise", tmp_path / "labels.csv", tmp_path / "tracks", "--rate", 5, "--out", tmp_path / "out.csv")
    assert "left out: unlabelled" in tcm(*arguments).err
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "video,label,count,total_seconds,mean_seconds,latency_seconds,watched_seconds",
        *["a,'=dig,2,6,3,1,15", "a,run,1,15,15,0,15", "b,'=dig,0,0,,,10", "b,run,0,0,,,10"],
        *["c,'=dig,0,0,,,12", "c,run,1,1,1,5,12"],
    ]
    tcm(*arguments, "--bin", 10)
    assert (tmp_path / "out.csv").read_text().splitlines()[1:3] == [
        "a,'=dig,0,10,2,4,3,1,10,0,2",
        "a,'=dig,10,20,0,2,,,5,2,0",
    ]
    assert (
        "the limit" in tcm(*arguments, "--bin", 1e-6, fails=True).err
        and "above zero" in tcm(*arguments, "--bin", 0, fails=True).err
    )


def test_totals_of_detections(tcm, run, generated, tmp_path):
    for name, more in {"found.csv": [], "found.json": [], "all.csv": ["--all"]}.items():
        tcm("detect", run, generated / "features", "--out", tmp_path / name, *more)
    found = read_detections(tmp_path / "found.csv")
    for name in ("found.csv", "found.json"):
        tcm("summarise", tmp_path / name, "--out", tmp_path / "totals.csv")
        totals = pd.read_csv(tmp_path / "totals.csv")
        assert len(totals) == 12 * 4 and totals["count"].sum() == len(found)
        assert totals["total_seconds"].sum() == pytest.approx((found["end"] - found["start"]).sum())
    assert "long ranked list" in tcm("summarise", tmp_path / "all.csv", "--out", tmp_path / "a.csv", fails=True).err


@pytest.mark.parametrize("suffix", [".eaf", ".boris"])
def test_tool_files_read_back_unchanged(tcm, run, generated, tmp_path, suffix):
    tcm("detect", run, generated / "features", "--out", tmp_path / f"tool/found{suffix}")
    read, found = read_labels(tmp_path / "tool", as_results=True), Detector.load(run).detect(generated / "features")
    assert read.problems == []
    read, found = (table[COLUMNS].sort_values(COLUMNS, ignore_index=True) for table in (read.segments, found))
    pd.testing.assert_frame_equal(read, found, atol=0.00051, rtol=0)
    assert (
        "overlap"
        in tcm("detect", run, generated / "features", "--all", "--out", tmp_path / f"all{suffix}", fails=True).err
    )


@pytest.mark.parametrize("class_from", [None, "tier"])
def test_a_corrected_elan_file_beside_a_sheet(tmp_path, class_from):
    rows = [("b", "dig", 1, 2), ("b", "dig", 3, 4), ("b", "dig", 8, 9), ("b", "notes", 0, 5)]
    write_detections(path := tmp_path / "b.eaf", pd.DataFrame(rows, columns=COLUMNS).assign(score=1))
    path.write_text(path.read_text().replace(">dig<", "><", 1).replace(">notes<", ">[Watched]<"))
    (tmp_path / "labels.csv").write_text("video,label,start,end,split\na,dig,0,1,test\n")
    labels = read_labels(tmp_path, LabelOptions(class_from=class_from)).settle()
    assert labels.segments.query("video == 'b'")[["label", "end", "split"]].to_numpy().tolist() == [
        ["dig", 2, "train"],
        ["dig", 4, "train"],
    ]


def test_tool_files_lead_to_their_video(tcm, tmp_path):
    for name in ("found.eaf", "found.boris"):
        tcm("detect", FIXTURES / "detector-v1", FIXTURES / "scene.mp4", "--out", tmp_path / name)
    root = ElementTree.parse(tmp_path / "found.eaf").getroot()
    assert list(dict.fromkeys(part.tag for part in root)) == ["HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE"]
    times = [int(slot.get("TIME_VALUE")) for slot in root.iter("TIME_SLOT")]
    assert times == sorted(times) != []
    observation = json.loads((tmp_path / "found.boris").read_text())["observations"]["scene"]
    for link in (root.find("HEADER/MEDIA_DESCRIPTOR").get("RELATIVE_MEDIA_URL"), *observation["file"]["1"]):
        assert (tmp_path / link).samefile(FIXTURES / "scene.mp4")
    assert list(observation["media_info"]["fps"].values()) == [10]
