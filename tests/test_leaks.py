"Nothing that a run has learned from is scored as held out, and each score is what it says it is."

import json
import shutil

import av
import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, QUICK, encode
from hypothesis import given
from hypothesis import strategies as st

from tcm.generated import render_videos
from tcm.inference.held_out import already_seen
from tcm.io.inputs import find_inputs
from tcm.io.labels.table import Labels
from tcm.io.splits import Splitting, assign_splits, draw

TINY = ["--backbone", "tiny", "--epochs", 1]


@pytest.fixture
def data(generated, tmp_path):
    return shutil.copytree(generated, tmp_path / "data")


def train(tcm, data, name, *more, **options):
    return tcm(
        "train", data / "features", data / "labels.csv", "--out", data / name, "--rate", 5, *QUICK, *more, **options
    )


def splits_of(run):
    return pd.read_csv(run / "labels.csv").groupby("video")["split"].first()


def test_copies_of_test_videos_change_nothing(tcm, data):
    train(tcm, data, "clean")
    labels = pd.read_csv(data / "labels.csv")
    shutil.copy(data / "features/test00.npy", data / "features/test00 (1).npy")
    np.savez(data / "features/val00 (1).npz", np.load(data / "features/val00.npy").T.astype(float))
    copies = labels.query("video in ['test00', 'val00']").assign(video=labels["video"] + " (1)", split="train")
    pd.concat([labels, copies]).to_csv(data / "labels.csv", index=False)
    for said in (train(tcm, data, "run").err, tcm("check", data / "labels.csv", data / "features", "--rate", 5).out):
        assert "copy of the test video test00" in said and "copy of the val video val00" in said
    assert (data / "run/model.safetensors").read_bytes() == (data / "clean/model.safetensors").read_bytes()


def test_a_drawn_split_keeps_copies_together(tcm, data):
    labels = pd.read_csv(data / "labels.csv").drop(columns="split")
    for video in labels["video"].unique():
        shutil.copy(data / f"features/{video}.npy", data / f"features/copy of {video}.npy")
    pd.concat([labels, labels.assign(video="copy of " + labels["video"])]).to_csv(data / "labels.csv", index=False)
    train(tcm, data, "run")
    splits = splits_of(data / "run")
    assert set(splits) == {"train", "test"} and all(
        splits[name] == splits[f"copy of {name}"] for name in labels["video"]
    )


@pytest.mark.parametrize("given_splits", [True, False])
def test_copies_of_clips(tcm, clips, tmp_path, given_splits):
    folder = shutil.copytree(clips if given_splits else clips / "train", tmp_path / "clips")
    for clip in list((folder / "test" if given_splits else folder).rglob("*.mp4")):
        shutil.copy(clip, (folder / "train" if given_splits else folder) / clip.parent.name / f"again {clip.name}")
    tcm("train-clips", folder, "--out", tmp_path / "run", *TINY)
    table = pd.read_csv(tmp_path / "run/labels.csv")
    assert table.groupby("sha256")["split"].nunique().max() == 1 and {"train", "test"} <= set(table["split"])


def test_a_video_that_was_encoded_again(tcm, tmp_path):
    labels, videos = render_videos(tmp_path, {"train": 2, "test": 1}, seconds=20), tmp_path / "videos"
    for video in ("test00", "train00"):
        with av.open(str(videos / f"{video}.mp4")) as file:
            pictures = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        encode(videos / f"{video} again.mkv", pictures, times=np.arange(200) / 10, options={"crf": "20"})

    def train(name, rows, *more, inputs=videos, **options):
        rows.to_csv(tmp_path / "labels.csv", index=False)
        brief = ("--epochs", 1, "--set", "updates_per_epoch=1")
        return tcm("train", inputs, tmp_path / "labels.csv", "--out", tmp_path / name, *brief, *more, **options).err

    copies = labels.assign(video=labels["video"] + " again")
    both, backbone = (
        pd.concat([labels, copies.query("split == 'test'").assign(split="train")]),
        FIXTURES / "recognizer-v2",
    )
    assert "copy of the test video test00" in train("first", both, "--backbone", backbone)
    tcm("extract", videos, "--out", tmp_path / "features", "--backbone", backbone)
    assert "copy of the test video test00" in train("extracted", both, inputs=tmp_path / "features")
    swapped = copies.query("video != 'train01 again'").replace({"split": {"train": "test", "test": "train"}})
    assert "train00 again: it is held out" in train("second", swapped, "--from", tmp_path / "first", fails=True)
    assert already_seen(tmp_path / "first", find_inputs(videos)) == {"train00", "train00 again", "train01"}


def test_an_extractor_that_has_seen_a_test_video(tcm, clips, tmp_path):
    render_videos(tmp_path, {"train": 2, "test": 1}, seconds=16)
    folder = shutil.copytree(clips, tmp_path / "clips")
    shutil.copy(tmp_path / "videos/test00.mp4", min((folder / "train").iterdir()) / "whole.mp4")
    tcm("train-clips", folder, "--out", tmp_path / "recognizer", *TINY)
    backbone, rest = (
        ["--backbone", tmp_path / "recognizer"],
        [tmp_path / "labels.csv", "--out", tmp_path / "run", *QUICK],
    )
    tcm("extract", tmp_path / "videos", "--out", tmp_path / "features", *backbone)
    for inputs in ([tmp_path / "videos", *backbone], [tmp_path / "features"]):
        assert "test00: it is held out, but the extractor" in tcm("train", *inputs, *rest, fails=True).err
    pd.read_csv(tmp_path / "labels.csv").drop(columns="split").to_csv(tmp_path / "labels.csv")
    tcm("train", tmp_path / "features", *rest)
    assert splits_of(tmp_path / "run")["test00"] == "train"


def test_videos_in_which_nothing_happens_are_drawn_too():
    rows = [(video, video, "dig" * (int(video) % 4 == 0), 0, 1) for video in map(str, range(100))]
    assign_splits(labels := Labels.of(rows), {video: video for video in labels.videos()}, Splitting())
    quiet = [video for video in labels.videos("test") if int(video) % 4]
    assert 10 <= len(quiet) <= 20 and len(quiet) < len(labels.videos("test"))


@given(st.sets(st.text("abc012", min_size=1, max_size=5), min_size=2, max_size=40), st.integers(1, 30))
def test_later_videos_never_move_a_test_video(names, more):
    before = draw(dict.fromkeys(names, {"x"}))
    assert 0 < len(before) < len(names)
    assert draw(dict.fromkeys([*names, *(f"later{n}" for n in range(more))], {"x"})) & names == before


def test_a_run_knows_what_it_trained_on_whatever_labels_come_later(tcm, run, data):
    labels = pd.read_csv(data / "labels.csv").assign(split="test")
    (data / "features/train00.npy").rename(data / "features/fresh.npy")
    labels.replace({"video": {"train00": "fresh"}}).to_csv(data / "other.csv", index=False)
    tcm("report", run, data / "features", data / "other.csv", "--split", "test", "--out", data / "report.html")
    page = (data / "report.html").read_text("utf-8")
    assert "2 test videos" in page and "fresh" not in page


def test_evaluate_detects_for_itself_and_a_short_list_has_no_map(tcm, run, data):
    def evaluate(*arguments):
        return json.loads(tcm("evaluate", run, *arguments, "--json").out)

    tcm("detect", run, data / "features", "--out", data / "long.csv", "--all", "--frame-scores", data / "frames")
    tcm("detect", run, data / "features", "--out", data / "short.csv")
    own, long, short = evaluate(data / "features"), evaluate(data / "long.csv"), evaluate(data / "short.csv")
    assert own["map"] == pytest.approx(long["map"], abs=0.01) and (own["cut"], long["cut"], short["cut"]) == (
        False,
        False,
        True,
    )
    said = tcm("evaluate", run, data / "short.csv").out
    assert said.startswith(f"Precision {short['precision']:.2f}") and "Segment mAP" not in said
    by_frame = evaluate(data / "features", "--protocol", "centres")
    assert by_frame["map"] == pytest.approx(evaluate(data / "frames")["map"], abs=0.01)
    (data / "tables").mkdir()
    for video in ("test00", "test01"):
        table = pd.DataFrame(np.load(data / f"features/{video}.npy")).add_prefix("f")
        table.set_index(pd.Index(table.index / 5, name="time")).to_csv(data / f"tables/{video}.csv")
    assert evaluate(data / "tables")["map"] == pytest.approx(own["map"], abs=0.01)
    shutil.copy(data / "features/train00.npy", data / "features/test00.npy")
    assert "copies" in tcm("evaluate", run, data / "features", fails=True).err


def test_a_version_1_run_is_scored_from_its_inputs(tcm, tmp_path):
    run = shutil.copytree(FIXTURES / "detector-v1", tmp_path / "run")
    truth = pd.read_csv(FIXTURES / "scene-detections.csv").drop(columns="score").assign(split="test")
    pd.concat([pd.read_csv(run / "labels.csv").query("split == 'train'"), truth]).to_csv(
        run / "labels.csv", index=False
    )
    assert json.loads(tcm("evaluate", run, FIXTURES / "features-v1", "--json").out)["map"] == 100


def test_results_have_the_labels_own_ids(tcm, data):
    for path in list((data / "features").iterdir()):
        path.rename(path.with_name(f"v_{path.name}"))
    shutil.copy(data / "features/v_test00.npy", data / "features/v_withheld.npy")
    train(tcm, data, "run")
    tcm("detect", data / "run", data / "features", "--out", data / "found.json")
    assert set(json.loads((data / "found.json").read_text())["results"]) == {
        *pd.read_csv(data / "labels.csv")["video"],
        "withheld",
    }


def test_thumos_excuses_and_every_step_skips(tcm, tmp_path):
    (folder := tmp_path / "thumos").mkdir()
    (folder / "Diving_test.txt").write_text("a 0 5\n")
    (folder / "Ambiguous_test.txt").write_text("a 20 25\n")
    (tmp_path / "found.csv").write_text("video,label,start,end,score\na,Diving,24,30,0.9\na,Diving,0,5,0.01\n")
    for protocol, expected in {"thumos14": 100, "segments": 50}.items():
        assert (
            json.loads(tcm("evaluate", folder, tmp_path / "found.csv", "--protocol", protocol, "--json").out)["map"]
            == expected
        )
    (tmp_path / "labels.csv").write_text("video,label,start,end,split\na,x,0.5,1.5,test\nquiet,,,,test\n")
    (tmp_path / "frames").mkdir()
    for video, score in {"a": 0.5, "quiet": 0.9}.items():
        (tmp_path / f"frames/{video}.csv").write_text(f"time,x\n0.5,0\n1.5,{score}\n")
    result = json.loads(
        tcm("evaluate", tmp_path / "labels.csv", tmp_path / "frames", "--protocol", "every-step", "--json").out
    )
    assert (result["videos"], result["map"]) == (1, 100)
