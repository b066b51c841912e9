"Who did it: animals and arenas as views of a recording, from the labels to the comparison."

import json
import shutil
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, SMALL_DETECTOR
from torch import nn

import tcm as package
from tcm.core.errors import InputError
from tcm.generated import generate_chases, render_videos
from tcm.io import video as video_module
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.result_files import read_results
from tcm.io.results import Record, Results
from tcm.io.video import frames_at, write_video
from tcm.metrics.segments import is_hit

COLUMNS = ["video", "label", "start", "end", "subject"]


@pytest.fixture(scope="module")
def cages(tmp_path_factory):
    "`tracks/` of pairs, their `labels.csv` and a `run`; and `three/tracks/` with labels of its own."
    folder = tmp_path_factory.mktemp("cages")
    generate_chases(folder, {"train": 6, "test": 3})
    generate_chases(folder / "three", {"test": 3}, animals=["Ash", "Birch", "Cedar"], seed=1)
    package.train_detector(folder / "tracks", folder / "labels.csv", folder / "run", 10, epochs=4, **SMALL_DETECTOR)
    return folder


def named_rightly(truth, found):
    "Of the bouts that match a chase, the share that name its chaser; and the share of the chases that were found."
    pairs = found.merge(truth, on=["video", "label"], suffixes=("", "_true"))
    shared = pairs[["end", "end_true"]].min(axis=1) - pairs[["start", "start_true"]].max(axis=1)
    pairs = pairs[shared > (pairs["end"] - pairs["start"]) / 2]
    return (pairs["subject"] == pairs["subject_true"]).mean(), is_hit(truth, found).sum() / len(truth)


@pytest.mark.parametrize("place", [".", "three"])
def test_the_chaser_is_named(cages, place):
    truth = pd.read_csv(cages / place / "labels.csv").query("split == 'test'")
    found = package.Detector.load(cages / "run").detect(sorted((cages / place).glob("tracks/test*")))
    right, recall = named_rightly(truth, found)
    assert right >= 0.95 and recall > 0.8 and set(found["subject"]) == set(truth["subject"])


@pytest.mark.parametrize("suffix", ["csv", "json", "eaf", "boris"])
def test_every_format_carries_the_subject(tcm, cages, tmp_path, suffix):
    tracks, out = cages / "three/tracks", tmp_path / f"found.{suffix}"
    tcm("detect", cages / "run", tracks, "--out", out)
    found = package.Detector.load(cages / "run").detect(tracks).round(3)
    listed = read_results(out).found.round(3)
    assert sorted(listed[COLUMNS].to_numpy().tolist()) == sorted(found[COLUMNS].to_numpy().tolist())
    totals = package.summarise(out).set_index(["video", "subject"])
    by_hand = (found["end"] - found["start"]).groupby([found["video"], found["subject"]]).sum()
    assert len(totals) == 9 and (totals["watched_seconds"] == 120).all()
    np.testing.assert_allclose(totals["total_seconds"], by_hand.reindex(totals.index, fill_value=0), atol=0.02)
    truth = pd.read_csv(cages / "three/labels.csv")
    wrong = truth.replace({"subject": {"Ash": "Birch", "Birch": "Cedar", "Cedar": "Ash"}})
    right, confused = (package.evaluate(own, out, protocol="agreement") for own in (truth, wrong))
    assert right["f1"] > 80 and confused["f1"] < 10 and right["videos"] == 3


def test_a_run_and_its_list_score_alike(tcm, cages, tmp_path):
    tcm(
        "detect",
        cages / "run",
        cages / "tracks",
        "--out",
        tmp_path / "all.csv",
        "--all",
        "--frame-scores",
        tmp_path / "f",
    )
    own, listed = (package.evaluate(cages / "run", given) for given in (cages / "tracks", tmp_path / "all.csv"))
    assert own["map"] == pytest.approx(listed["map"], abs=0.5) and own["map"] > 70 and own["videos"] == 3
    frames = [
        package.evaluate(cages / "run", given, protocol="centres") for given in (cages / "tracks", tmp_path / "f")
    ]
    assert frames[0]["map"] == pytest.approx(frames[1]["map"], abs=0.01)
    tcm("report", cages / "run", cages / "tracks", "--out", tmp_path / "report.html")
    assert "test00 \\u00bb Black" in (tmp_path / "report.html").read_text("utf-8")


def test_correcting_only_a_subject_is_a_correction(tcm, cages, tmp_path):
    tcm("detect", cages / "run", cages / "tracks/test00.csv", "--out", out := tmp_path / "found.boris")
    project = json.loads(out.read_text())
    assert [own["name"] for own in project["subjects_conf"].values()] == ["White", "Black"]
    for event in project["observations"]["test00"]["events"][:2]:
        event[1] = {"White": "Black", "Black": "White"}[event[1]]
    out.write_text(json.dumps(project))
    assert read_labels(out).settle().segments["subject"].iloc[0] == event[1]


def test_a_name_that_matches_nothing(tcm, cages, tmp_path):
    labels, path = pd.read_csv(cages / "labels.csv"), tmp_path / "labels.csv"
    words = [cages / "tracks", path, "--rate", 10, "--out", tmp_path / "run", *QUICK]
    labels.replace({"subject": {"White": "Whyte"}}).to_csv(path, index=False)
    assert "It has White, Black" in tcm("train", *words, fails=True).err
    assert "It has White, Black" in tcm("check", path, cages / "tracks", "--rate", 10, fails=True).out
    labels.assign(subject=labels["subject"].mask(labels.index == 3, "")).to_csv(path, index=False)
    assert "row 5: it does not say who acts" in tcm("train", *words, fails=True).err
    labels.replace({"subject": {"White": "M1", "Black": "M2"}}).to_csv(path, index=False)
    assert "name them as the tracks do: White, Black" in tcm("train", *words).err
    assert "subject" not in package.Detector.load(tmp_path / "run").detect(cages / "tracks/test00.csv")


def test_totals_take_their_animals_from_the_tracks(cages):
    inputs = {"pair": cages / "tracks/test00.csv", "three": cages / "three/tracks/test00.csv"}
    rows = [("pair", "chase", 1, 3, "white"), ("pair", "fight", 5, 6, ""), ("three", "chase", 1, 5, "Ash")]
    labels = pd.DataFrame(rows, columns=COLUMNS)
    table = package.summarise(labels, inputs, rate=10, options=LabelOptions(watched="all"))
    seconds = table.set_index(["subject", "label"])["total_seconds"]
    assert len(seconds) == 10 and seconds[seconds > 0].to_dict() == {
        ("Black", "fight"): 1,
        ("White", "chase"): 2,
        ("White", "fight"): 1,
        ("Ash", "chase"): 4,
    }
    with pytest.raises(InputError, match="no subject Asch in three"):
        package.summarise(labels.replace("Ash", "Asch"), inputs, rate=10)


def test_a_video_with_no_subjects_keeps_its_totals():
    rows = [("a", "dig", 1, 3, "x"), ("b", "dig", 1, 2, "y"), ("c", "fight", 1, 5, "")]
    table = package.summarise(pd.DataFrame(rows, columns=COLUMNS)).query("count > 0")
    assert table[["video", "subject", "total_seconds"]].to_numpy().tolist() == [
        ["a", "x", 2],
        ["b", "y", 1],
        ["c", "", 4],
    ]


def test_marks_and_silence_belong_to_one_subject(cages, caplog):
    labels = pd.read_csv(cages / "labels.csv").query("video in ['train00', 'train01']")
    mark = pd.DataFrame([("train00", "[watched]", 0, 50, "white", "train")], columns=[*COLUMNS, "split"])

    def seconds(labels, **options):
        learn = package.detector_learner(cages / "tracks", labels, 10, validation=0, options=LabelOptions(**options))
        pieces = learn.prepared.inputs
        return {pieces.pieces[name].video: round(own) for name, own in pieces.durations().items()}

    expected = {"train00 » White": 50, "train00 » Black": 120, "train01 » White": 120, "train01 » Black": 120}
    assert seconds(pd.concat([labels, mark])) == expected
    totals = package.summarise(pd.concat([labels, mark]), cages / "tracks", rate=10)
    assert dict(zip(totals["video"] + " » " + totals["subject"], totals["watched_seconds"])) == expected
    resident = labels.query("subject == 'White'")
    assert set(seconds(resident)) == {"train00 » White", "train01 » White"} and "subject Black" in caplog.text
    assert len(seconds(resident, watched="all")) == 4


def test_a_lost_animal_does_not_hide_the_others(cages, tmp_path):
    table = pd.read_csv(cages / "three/tracks/test00.csv", header=[0, 1, 2, 3], index_col=0)
    table.loc[300:599, table.columns.get_level_values(1) == "Cedar"] = np.nan
    table.to_csv(tmp_path / "cage.csv")
    totals = package.summarise(package.Detector.load(cages / "run").detect(tmp_path / "cage.csv"))
    assert dict(zip(totals["subject"], totals["watched_seconds"])) == {"Ash": 120, "Birch": 120, "Cedar": 90}


def test_a_merged_run_is_scored_against_the_union():
    truth = pd.DataFrame([("a", "dig", 0, 6, "x"), ("a", "dig", 4, 10, "y")], columns=COLUMNS).assign(split="test")
    found = pd.DataFrame({"video": ["a"], "label": "dig", "start": 0, "end": 10, "score": 0.9})
    assert package.evaluate(truth, found)["map"] == 100


@pytest.mark.parametrize("videos", [2, 6])
@pytest.mark.slow
def test_views_of_a_recording_share_their_folds(cages, tmp_path, videos):
    labels = pd.read_csv(cages / "labels.csv").drop(columns="split")
    labels = labels[labels["video"].isin(labels["video"].unique()[:videos])]
    package.train_detector(
        cages / "tracks", labels, tmp_path, 10, folds=2, epochs=1, updates_per_epoch=3, **SMALL_DETECTOR
    )
    plan = pd.DataFrame(json.loads((tmp_path / "config.json").read_text("utf-8"))["folds"]["plan"])
    white, black = (plan[plan[0].str.endswith(name)].sort_values([0, 1])[[1, 2, 3]] for name in ("White", "Black"))
    assert white.to_numpy().tolist() == black.to_numpy().tolist() and set(white[3]) == {1, 2}
    result = package.evaluate(tmp_path, cages / "tracks")
    assert result["videos"] == videos and result["agreement"]["seconds"] == pytest.approx(2 * 120 * videos)


def test_cage_mates_are_one_unit():
    videos, seconds = list("aabbccdd"), np.array([6.0, 8, 12, 14, 3, 5, 20, 30])
    found = pd.DataFrame({"video": videos, "label": "dig", "start": 0.0, "end": seconds, "score": 0.9})
    found["subject"] = ["x", "y"] * 4
    record = Record(status="ok", seconds=60, counts={"dig": 2}, subjects={"x": [], "y": []})
    sheet = found[["video", "subject"]].assign(id=range(8), line=["wild", "mutant"] * 4)

    def row(record, **options):
        results = Results(found, dict.fromkeys(videos, record)).table()
        return package.compare(results, **options).query("measure == 'seconds_per_minute'").iloc[-1]

    whole, cages = row(record), seconds.reshape(4, 2).mean(axis=1)
    assert whole["units"] == 4 and whole["estimate"] == seconds.mean()
    assert whole["high"] - whole["estimate"] == pytest.approx(3.1824 * cages.std(ddof=1) / 2, rel=1e-4)
    assert row(record, sheet=sheet, unit_by="id")["units"] == 4
    apart = record.model_copy(update={"arenas": {"x": [0, 0, 8, 8], "y": [8, 0, 8, 8]}})
    assert row(apart, sheet=sheet, unit_by="id")["units"] == 8
    assert row(record, sheet=sheet, by="line")["estimate"] == seconds[1::2].mean() - seconds[::2].mean()


@pytest.mark.slow
def test_a_blind_check_by_subject(cages, tmp_path):
    tracks, truth, videos = cages / "three/tracks", pd.read_csv(cages / "three/labels.csv"), tmp_path / "videos"
    drawn = package.sample(cages / "run", tracks, 5, tmp_path / "sample.csv")
    assert (
        set(package.suggest(tracks, 1, run=cages / "run")["subject"]) <= set(drawn["subject"]) == set(truth["subject"])
    )
    write_video(videos / "test00.mp4", np.zeros((120, 16, 16, 3), np.uint8), rate=1)
    for name in ("test01", "test02"):
        shutil.copy(videos / "test00.mp4", videos / f"{name}.mp4")
    served = package.label(videos, checked := tmp_path / "checked.csv", tmp_path / "sample.csv")
    for number, row in enumerate(drawn.itertuples()):
        address = served.url.replace("/?", f"/stretches/{number}?")
        view = json.load(urlopen(address))
        assert view["subjects"] == [row.subject] and not view["done"]
        own = truth.query("video == @row.video and subject == @row.subject and end > @row.start and start < @row.end")
        bars = own.assign(**own[["start", "end"]].clip(row.start, row.end))[COLUMNS[1:]].to_dict("records")
        for done in [False, True][number > 0 :]:
            sent = json.dumps({"version": view["version"], "done": done, "bars": bars}).encode()
            view |= json.load(urlopen(Request(address, sent, method="PUT")))
    served.stop()
    found = package.Detector.load(cages / "run").detect(tracks)
    table = package.compare(found, tmp_path / "result.html", sample=tmp_path / "sample.csv", checked=checked)
    assert table["estimate"][0] == pytest.approx((truth["end"] - truth["start"]).sum() / 18, rel=0.15)


def tile(paths, out, seconds):
    write_video(
        out, np.concatenate([frames_at(path, np.arange(0.02, seconds, 0.1), (48, 64)) for path in paths], 2), 10
    )


@pytest.mark.parametrize("encoder", ["learn", "frozen"])
@pytest.mark.slow
def test_arenas_are_the_videos_that_they_show(tcm, tmp_path, monkeypatch, encoder):
    labels = render_videos(tmp_path, {"train": 4, "test": 2}, seconds=12)
    paths, names = sorted(tmp_path.glob("videos/*")), sorted(set(labels["video"]))
    for number in range(3):
        tile(paths[2 * number :][:2], tmp_path / f"pairs/pair{number}.mp4", 12)
    place = labels["video"].map(names.index)
    labels = labels.assign(video="pair" + (place // 2).astype(str), subject=np.where(place % 2, "right", "left"))
    own = {"encoder": "learn"} if encoder == "learn" else {"backbone": nn.AdaptiveAvgPool2d(2)}
    arenas, settings = {"left": (0, 0, 64, 48), "right": (64, 0, 64, 48)}, {"epochs": 1, "updates_per_epoch": 3}
    with pytest.raises(InputError, match="It has left, middle"):
        package.detector_learner(tmp_path / "pairs", labels, arenas=["left=0,0,9,9", "middle=9,0,9,9"], **own)
    opened, decoded = [], video_module.Sampler.decoded
    monkeypatch.setattr(video_module.Sampler, "decoded", lambda self: opened.append(self.path) or decoded(self))
    detector = package.train_detector(tmp_path / "pairs", labels, tmp_path / "run", arenas=arenas, **own, **settings)
    assert len(opened) == len(set(opened)) == 2
    learn = package.detector_learner(tmp_path / "pairs", labels, arenas=arenas, validation=0, **own)
    left, right = (np.asarray(learn.dataset.inputs[f"pair1 » {side}"].values, float) for side in arenas)
    swapped = package.detector_learner(
        tmp_path / "pairs", labels, arenas=dict(zip(arenas, [*arenas.values()][::-1])), validation=0, **own
    )
    assert np.array_equal(swapped.dataset.inputs["pair1 » left"].values, right) and not np.array_equal(left, right)

    opened.clear()
    tile([paths[1], paths[2], paths[0]], tmp_path / "three.mp4", 12)
    boxes = {name: (64 * place, 0, 64, 48) for place, name in enumerate("abc")}
    three = detector.batch(tmp_path / "three.mp4", arenas=boxes).views("three")[0]
    assert len(opened) == 1
    two = detector.batch(tmp_path / "pairs/pair0.mp4").views("pair0")[0]
    apart = {(new, old): np.abs(three[new].values - two[old].values).mean() for new in "abc" for old in arenas}
    assert sorted(apart, key=apart.get)[:2] in ([("a", "right"), ("c", "left")], [("c", "left"), ("a", "right")])
    if encoder == "learn":
        words = [part for name in "ab" for part in ("--arena", f"{name}={','.join(map(str, boxes[name]))}")]
        tcm("detect", tmp_path / "run", tmp_path / "three.mp4", "--out", tmp_path / "found.csv", *words)
        assert set(package.summarise(tmp_path / "found.csv")["subject"]) == {"a", "b"}
        assert (
            "--arena"
            in tcm("detect", tmp_path / "run", tmp_path / "three.mp4", "--out", tmp_path / "found.csv", fails=True).err
        )
        tcm("report", tmp_path / "run", tmp_path / "pairs", "--out", tmp_path / "report.html")
