"Results know what was looked at, a batch loses nothing, and a zero always means that the model looked."

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, KILL, stop

from tcm.core.files import read_config, write_config
from tcm.core.outputs import locked
from tcm.inference.detector import Detector
from tcm.inference.evaluate import evaluate
from tcm.inference.summarise import summarise

CLASSES = ["belt", "fall", "flash", "rise"]


@pytest.fixture(scope="module")
def run(run, tmp_path_factory):
    "With a threshold well above its false alarms, so that no processor's rounding finds something in `quiet`."
    folder = shutil.copytree(run, tmp_path_factory.mktemp("strict") / "run")
    write_config(folder, read_config(folder, "detector") | {"threshold": 0.55})
    return folder


@pytest.fixture
def inputs(generated, tmp_path):
    "Two videos with actions, one with none, and one that cannot be read."
    (folder := tmp_path / "inputs").mkdir()
    for video in ("test00", "test01"):
        shutil.copy(generated / f"features/{video}.npy", folder)
    values, labels = np.load(folder / "test00.npy"), pd.read_csv(generated / "labels.csv").query("video == 'test00'")
    times = np.arange(300)[:, None] / 5
    busy = ((times > labels["start"].to_numpy() - 1) & (times < labels["end"].to_numpy() + 1)).any(axis=1)
    np.save(folder / "quiet.npy", np.resize(values[~busy], (40, 24)))
    (folder / "broken.npy").write_bytes(b"junk")
    return folder


@pytest.fixture
def totals(tcm, tmp_path):
    def run(*arguments):
        said = tcm("summarise", *arguments, "--out", tmp_path / "totals.csv").err
        return pd.read_csv(tmp_path / "totals.csv"), said

    return run


def test_a_failed_or_unread_video_is_never_a_zero(tcm, run, inputs, generated, totals, tmp_path):
    tcm("detect", run, inputs, "--out", out := tmp_path / "found.csv", fails=True)
    found, record = pd.read_csv(out), pd.read_csv(tmp_path / "found.videos.csv", index_col="video")
    assert list(found) == ["video", "label", "start", "end", "score"]
    assert record["status"][["broken", "test00"]].tolist() == ["failed", "ok"]
    assert record["watched_seconds"].fillna(-1).to_dict() == {"broken": -1, "quiet": 8, "test00": 60, "test01": 60}
    shutil.copy(generated / "features/val00.npy", inputs / "unread.npy")
    for more in ([], [inputs]):  # with no --rate
        table, said = totals(out, *more)
        assert "broken" in said and ("looked at them: unread" in said) == bool(more)
        assert table["video"].unique().tolist() == ["quiet", "test00", "test01"] and len(table) == 3 * 4
        assert table.query("video == 'quiet'")[["count", "watched_seconds"]].to_numpy().tolist() == [[0, 8]] * 4
        assert table["total_seconds"].sum() == pytest.approx((found["end"] - found["start"]).sum())


def test_a_class_that_was_never_found_gets_zeros(tcm, run, inputs, totals, tmp_path):
    tcm("detect", run, inputs / "test00.npy", "--out", tmp_path / "found.csv", "--threshold", 1)
    for table in (totals(tmp_path / "found.csv")[0], summarise(Detector.load(run).detect(inputs / "quiet.npy"))):
        assert table["label"].tolist() == CLASSES and table["count"].tolist() == [0] * 4


def test_a_list_with_no_record_gets_no_invented_zeros(tcm, run, inputs, totals, tmp_path):
    tcm("detect", run, inputs, "--out", tmp_path / "found.csv", fails=True)
    expected = totals(tmp_path / "found.csv")[0].query("video != 'quiet'").reset_index(drop=True)
    (tmp_path / "found.videos.csv").unlink()
    table, said = totals(tmp_path / "found.csv", inputs, "--rate", 5)
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)
    assert "broken, quiet" in said


def test_every_format_gives_the_same_totals(tcm, run, inputs, totals, tmp_path):
    "One video stops behaving early, which must not be taken for the end of its labelling."
    np.save(
        inputs / "test01.npy", np.concatenate([np.load(inputs / "test01.npy"), *[np.load(inputs / "quiet.npy")] * 50])
    )
    tables = []
    for suffix in ("csv", "json", "eaf", "boris"):
        tcm("detect", run, inputs, "--out", out := tmp_path / f"{suffix}/found.{suffix}", fails=True)
        for given in (out, out.parent):
            table, said = totals(given, "--bin", 100)
            assert "broken" in said
            tables.append(table)
    assert tables[0].query("video == 'test01' and label == 'belt'")["watched_seconds"].tolist() == [100] * 4 + [60]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0])
    moved = shutil.copy(tmp_path / "eaf/found.quiet.eaf", tmp_path / "moved.eaf")
    assert totals(moved)[0]["watched_seconds"].tolist() == [8] * 4


def test_a_corrected_list(tcm, run, inputs, totals, tmp_path):
    tcm("detect", run, inputs, "--out", out := tmp_path / "found.csv", fails=True)
    before, found = totals(out)[0], pd.read_csv(out)
    out.write_text(out.read_text() + "quiet,Belt,1,3,\n")
    after = totals(out)[0]
    assert after.iloc[0].tolist() == ["quiet", "belt", 1, 2, 2, 1, 8] and after[1:].equals(before[1:])
    pd.concat(
        [found.drop(columns="score"), pd.DataFrame([{"video": "quiet", "label": "groom", "start": 1, "end": 2}])]
    ).to_csv(out, index=False)
    assert totals(out)[0].query("label == 'groom'")["video"].tolist() == ["quiet"]  # nobody looked for it elsewhere
    found.query("video != 'test00' and label != 'belt'").to_csv(out, index=False)
    table, said = totals(out)
    assert "test00" in said and "belt" in said and not {"test00", "belt"} & {*table["video"], *table["label"]}
    out.write_text(out.read_text() + "test00,,,,\n")
    assert totals(out)[0].query("video == 'test00'")["count"].tolist() == [0] * 3


def test_a_record_that_a_spreadsheet_saved(tcm, run, inputs, totals, tmp_path):
    tcm("detect", run, inputs, "--out", out := tmp_path / "found.csv", fails=True)
    before, record = totals(out)[0], pd.read_csv(path := tmp_path / "found.videos.csv")
    record.to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert totals(out)[0].equals(before)
    for seconds, message in {np.nan: "row 3", np.inf: "seconds is wrong", 20: "ends after test00"}.items():
        record.assign(seconds=seconds).to_csv(path, index=False)
        assert message in tcm("summarise", out, "--out", tmp_path / "a.csv", fails=True).err


def test_parts_are_joined(tcm, run, inputs, totals, tmp_path):
    tcm("detect", run, inputs, "--out", tmp_path / "whole.csv", fails=True)
    for path in inputs.iterdir():
        tcm("detect", run, path, "--out", tmp_path / f"parts/{path.stem}.csv", fails=path.stem == "broken")
    table, said = totals(tmp_path / "parts")
    assert table.equals(totals(tmp_path / "whole.csv")[0]) and "broken" in said
    shutil.copy(inputs / "quiet.npy", inputs / "broken.npy")
    tcm("detect", run, inputs / "broken.npy", "--out", tmp_path / "parts/again.json")
    assert len(totals(tmp_path / "parts")[0]) == 4 * 4
    shutil.copy(tmp_path / "parts/test00.csv", tmp_path / "parts/test00 (1).csv")
    assert "both have" in tcm("summarise", tmp_path / "parts", "--out", tmp_path / "a.csv", fails=True).err


def test_names_do_not_depend_on_failures(tcm, run, inputs, tmp_path):
    (kept := tmp_path / "x.eaf").write_text("somebody's work")
    tcm("detect", run, inputs / "broken.npy", inputs / "test00.npy", "--out", kept, "--overwrite", fails=True)
    assert kept.read_text() == "somebody's work" and [path.name for path in tmp_path.glob("x.*.eaf")] == [
        "x.test00.eaf"
    ]


def test_a_name_stands_for_its_latest_files(tcm, run, inputs, totals, tmp_path):
    for videos in (["quiet"], ["test00", "test01"]):
        tcm("detect", run, *(inputs / f"{video}.npy" for video in videos), "--out", tmp_path / "found.eaf")
        assert totals(tmp_path / "found.eaf")[0]["video"].unique().tolist() == videos
    for video, name, message in [("quiet", "a.vtt", "subtitles"), ("broken", "b.csv", "nothing to add up")]:
        tcm("detect", run, inputs / f"{video}.npy", "--out", tmp_path / name, fails=video == "broken")
        assert message in tcm("summarise", tmp_path / name, "--out", tmp_path / "c.csv", fails=True).err


def test_scores_leave_out_what_was_not_looked_at(tcm, run, inputs, generated, tmp_path):
    (inputs / "test01.npy").write_bytes(b"junk")
    tcm("detect", run, inputs, "--out", tmp_path / "all.csv", "--all", fails=True)
    result = evaluate(run, tmp_path / "all.csv")
    alone = evaluate(
        pd.read_csv(generated / "labels.csv").query("video == 'test00'"), pd.read_csv(tmp_path / "all.csv")
    )
    assert (result["videos"], result["map"]) == (1, alone["map"]) and "test01" in result["notes"][0]


def test_point_events_are_counted_at_their_own_times(totals, tmp_path):
    rows = [f"a,peck,{time},{time}" for time in np.arange(20) / 2 + 5]
    (sheet := tmp_path / "labels.csv").write_text("\n".join(["video,label,start,end", "a,[watched],2,22", *rows]))
    assert totals(sheet)[0].iloc[0].tolist() == ["a", "peck", 20, 0, 0, 3, 20]
    binned = totals(sheet, "--bin", 5)[0]
    assert binned[["bin_start", "count"]].to_numpy().tolist() == [[2, 4], [7, 10], [12, 6], [17, 0]]


def test_a_subject_with_no_bout_gets_zeros():
    labels = pd.DataFrame(
        {"video": list("aab"), "subject": ["hen", "cock", "hen"], "label": "dig", "start": 1, "end": 2}
    )
    counts = summarise(labels).set_index(["video", "subject"])["count"].to_dict()
    assert counts == {("a", "cock"): 1, ("a", "hen"): 1, ("b", "cock"): 0, ("b", "hen"): 1}


@pytest.mark.parametrize("videos", [12, pytest.param(500, marks=pytest.mark.slow)])
def test_a_killed_batch_resumes_to_the_same_files(tcm, run, generated, tmp_path, videos):
    (folder := tmp_path / "inputs").mkdir()
    values = np.load(generated / "features/test00.npy")
    for number in range(videos):
        np.save(folder / f"v{number:03}.npy", np.roll(values, number, axis=0)[:100])
    tcm("detect", run, folder, "--out", tmp_path / "whole/found.csv")
    arguments = ("detect", run, folder, "--out", tmp_path / "broken/found.csv", "--resume")
    assert stop(videos // 2, KILL, *arguments).returncode == -KILL
    assert f"{videos // 2} of {videos} inputs were done" in tcm(*arguments).err
    for name in ("found.csv", "found.videos.csv"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_resume_redoes_whatever_has_changed(tcm, run, inputs, tmp_path):
    arguments = ("detect", run, inputs, "--out", tmp_path / "found.csv", "--resume")
    tcm(*arguments, fails=True)
    for name in ("broken", "quiet"):
        shutil.copy(inputs / "test00.npy", inputs / f"{name}.npy")
    assert "2 of 4 inputs were done" in tcm(*arguments).err
    counts = pd.read_csv(tmp_path / "found.csv")["video"].value_counts()
    assert counts["broken"] == counts["quiet"] == counts["test00"]
    assert "would be lost" in tcm("detect", run, inputs / "quiet.npy", *arguments[3:], fails=True).err
    assert "0 of 4 inputs were done" in tcm(*arguments, "--threshold", 0.9).err
    before = [(tmp_path / name).read_bytes() for name in ("found.csv", "found.videos.csv")]
    tcm(*arguments, "--time-axis", 1, fails=True)  # every input fails
    assert before == [(tmp_path / name).read_bytes() for name in ("found.csv", "found.videos.csv")]


def test_the_output_is_tried_and_locked_first(tcm, run, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "features", lambda *arguments: pytest.fail("work was done"))
    with locked(out := tmp_path / "found.csv"):
        assert "another command" in tcm("detect", run, inputs, "--out", out, fails=True).err
    assert "Nothing can be" in tcm("detect", run, inputs, "--out", inputs / "quiet.npy/found.csv", fails=True).err


def test_poses_are_linked_to_their_videos(tcm, tmp_path):
    arguments = ("detect", FIXTURES / "poses-v2", FIXTURES / "hen.csv", "--out", out := tmp_path / "found.boris")
    assert "--videos" in tcm(*arguments).err
    (tmp_path / "videos").mkdir()
    shutil.copy(FIXTURES / "scene.mp4", tmp_path / "videos/hen.mp4")
    assert "--videos" not in tcm(*arguments, "--videos", tmp_path / "videos").err
    observation = json.loads(out.read_text())["observations"]["hen"]
    assert observation["media_info"]["fps"] == {"videos/hen.mp4": 10}
