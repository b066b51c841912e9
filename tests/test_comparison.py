"suggest, sample and compare, with generated labels standing in for the person."

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, person

import tcm as package
from tcm.generated import generate_features, render_videos
from tcm.io.labels.read import read_labels


@pytest.fixture(scope="module")
def study(run, tmp_path_factory):
    "Eight new recordings, their detections, a sample and its check."
    folder = tmp_path_factory.mktemp("study")
    labels = generate_features(folder, {"known": 12, "new": 8})  # the first twelve have the run's own scripts
    labels.query("split == 'new'").drop(columns="split").to_csv(folder / "labels.csv", index=False)
    for path in folder.glob("features/known*"):
        path.unlink()
    package.detect_files(run, folder / "features", folder / "found.csv")
    drawn = package.sample(run, folder / "features", 4, folder / "sample.csv")
    person(pd.read_csv(folder / "labels.csv"), drawn).to_csv(folder / "checked.csv", index=False)
    rows = [f"new{n:02}.npy;{['=wild', ' Mutant', '=Wild', 'mutant'][n % 4]};cage{n % 4}" for n in range(8)]
    (folder / "animals.csv").write_text("\n".join(["File;Line;Cage", *rows]))
    return folder


@pytest.fixture
def here(study, tmp_path, monkeypatch):
    shutil.copytree(study, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


CHECK = ["--sample", "sample.csv", "--checked", "checked.csv"]


def true_rates(truth, minutes):
    lengths = (truth["end"] - truth["start"]).groupby(truth["label"])
    return np.column_stack([lengths.sum(), lengths.size()]).ravel() / minutes


def test_a_check_of_everything_gives_the_persons_totals(run, generated):
    "Half of these inputs are labelled already, under other names, and one new one has a training video's name."
    truth = pd.read_csv(generated / "labels.csv").query("video in ['train00', 'train01']").drop(columns="split")
    arrays = {name: np.load(generated / f"features/{name}.npy") for name in ("train00", "train01")}
    inputs = {"renamed": generated / "features/train00.npy", "train01": arrays["train01"] + np.float32(0.01)}
    truth = truth.replace("train00", "renamed")
    drawn = package.sample(run, inputs, 99)
    assert set(drawn["video"]) == {"train01"} and (drawn["chance"] == 1).all()
    table = package.compare(package.Detector.load(run).detect(inputs), sample=drawn, checked=person(truth, drawn))
    assert np.allclose(table["estimate"], true_rates(truth, 2))


def test_a_biased_list_is_corrected(tcm, run, here):
    tcm("detect", run, "features", "--out", "few.csv", "--threshold", 0.99)
    said = tcm("compare", "few.csv", "--out", "plain.csv").err
    tcm("compare", "few.csv", "--out", "result.csv", *CHECK)
    plain, result, truth = pd.read_csv("plain.csv"), pd.read_csv("result.csv"), true_rates(pd.read_csv("labels.csv"), 8)
    assert "uncorrected" in said and plain["note"].str.startswith("uncorrected").all()
    assert list(result)[:6] == ["group", "label", "measure", "estimate", "low", "high"] and set(result["group"]) == {
        "all"
    }
    assert (plain["estimate"] < truth / 2).all() and np.allclose(result["estimate"][::2], truth[::2], rtol=0.15)
    assert ((result["low"] < truth) & (truth < result["high"])).sum() >= 7  # of eight 95% intervals


def test_groups_units_and_the_page(tcm, here):
    words = ["compare", "found.csv", "--sheet", "animals.csv", "--by", "line", *CHECK]
    tcm(*words, "--out", "each.csv")
    tcm(*words, "--out", "cages.csv", "--unit-by", "cage")
    each, cages = (pd.read_csv(name).groupby("group") for name in ("each.csv", "cages.csv"))
    assert cages["units"].first().to_dict() == {"'=wild": 2, "'=wild - Mutant": 4, "Mutant": 2}
    wild, mutant, difference = (
        each.get_group(name)["estimate"].to_numpy() for name in ("'=wild", "Mutant", "'=wild - Mutant")
    )
    assert np.allclose(difference, wild - mutant, atol=1e-3) and np.allclose(
        cages.get_group("Mutant")["estimate"], mutant
    )
    tcm(*words, "--out", "result.html")
    with open("result.html", encoding="utf-8") as file:
        page = " ".join(file.read().split())
    assert (
        "48 stretches of about 5 s" in page
        and "Mutant, n = 4" in page
        and "Correlation" in page
        and "nan" not in page.split("</style>")[1].split("<img")[0]
    )
    tcm("summarise", "found.csv", "--sheet", "animals.csv", "--out", "totals.csv")
    assert pd.read_csv("totals.csv").query("video == 'new03'")[["Line", "Cage"]].iloc[0].tolist() == ["Mutant", "cage3"]


def test_unfinished_stretches_are_not_empty(tcm, here):
    drawn, truth = pd.read_csv("sample.csv"), pd.read_csv("labels.csv")
    person(truth, drawn[:30]).to_csv("checked.csv", index=False)
    assert "Unfinished: 18 of 48" in tcm("compare", "found.csv", "--out", "part.csv", *CHECK).err
    assert "Unfinished" in tcm("compare", "found.csv", "--out", "part.csv", *CHECK, "--watched", "all").err
    assert np.allclose(pd.read_csv("part.csv")["estimate"][::2], true_rates(truth, 8)[::2], rtol=0.2)
    person(truth, drawn[:4]).to_csv("checked.csv", index=False)
    assert "Only 4 stretches" in tcm("compare", "found.csv", "--out", "part.csv", *CHECK, fails=True).err
    person(truth, drawn).query("label != '[watched]' and video != 'new00'").to_csv("checked.csv", index=False)
    assert "--watched all" in tcm("compare", "found.csv", "--out", "part.csv", *CHECK, fails=True).err
    assert "Unfinished" not in tcm("compare", "found.csv", "--out", "part.csv", *CHECK, "--watched", "all").err


def test_doubts_about_the_check_and_the_sheet(tcm, here):
    pd.read_csv("checked.csv").query("label != 'belt'").to_csv("checked.csv", index=False)
    with open("animals.csv", "a") as file:
        file.write("\nlost;mutant;cage9")
    words = ["compare", "found.csv", "--out", "result.csv", *CHECK, "--sheet", "animals.csv"]
    said = tcm(*words, "--by", "line").err
    assert "no belt" in said and "share their Cage" in said and "names lost" in said
    result = pd.read_csv("result.csv")
    assert (result["estimate"].isna() == (result["label"] == "belt")).all()
    assert "Paired: 2 of the units" in tcm(*words, "--by", "cage", "--unit-by", "line").err


def test_what_compare_refuses(tcm, run, here):
    def refusal(*words):
        return tcm("compare", *words, "--out", "result.csv", fails=True).err

    tcm("train", "features", "labels.csv", "--out", "other", "--rate", 5, *QUICK)
    tcm("detect", "other", "features", "--out", "other.csv")
    assert "another run's" in refusal("other.csv", *CHECK)
    assert "not blind" in refusal("found.csv", "--sample", "sample.csv", "--checked", "found.csv")
    assert "labels.design.json" in refusal("found.csv", "--sample", "labels.csv", "--checked", "checked.csv")
    assert "go together" in refusal("found.csv", "--sample", "sample.csv") + refusal("found.csv", "--by", "line")
    assert "not the results" in refusal("labels.csv")
    assert "no column named sex" in refusal("found.csv", "--sheet", "animals.csv", "--by", "sex")
    with open("animals.csv", "a") as file:
        file.write("\nnew00;mutant;cage0")
    assert "rows 2, 10 disagree" in refusal("found.csv", "--sheet", "animals.csv", "--by", "line")


def test_suggestions_are_new_spread_and_never_a_fair_test(tcm, run, here):
    truth = pd.read_csv("labels.csv")
    tcm("suggest", "features", "--minutes", 2, "--rate", 5, "--out", "first.csv")
    first = pd.read_csv("first.csv")
    assert list(first) == ["video", "start", "end"] and first["video"].nunique() >= 6
    assert (first["end"] - first["start"]).sum() == pytest.approx(120, abs=0.1)
    person(truth, first).to_csv("mine.csv", index=False)
    tcm("suggest", "features", "--minutes", 4, "--run", run, "--labels", "mine.csv", "--out", "next.csv")
    both = first.merge(second := pd.read_csv("next.csv"), on="video")
    assert (np.minimum(both["end_x"], both["end_y"]) <= np.maximum(both["start_x"], both["start_y"])).all()
    person(truth, second).to_csv("elsewhere.csv", index=False)  # as in BORIS, with no from_model column
    assert (
        read_labels("elsewhere.csv").table["from_model"].all()
        and not read_labels("labels.csv").table["from_model"].any()
    )
    tcm("train", "features", "elsewhere.csv", "--out", "second", "--rate", 5, "--folds", 2, *QUICK)
    assert "NOT A FAIR SCORE" in tcm("evaluate", "second", "features").out


def test_a_runs_own_labels_and_test_videos_are_not_suggested(tcm, run, generated, tmp_path):
    words = ["suggest", generated / "features", "--minutes", 1, "--run", run, "--out", tmp_path / "next.csv"]
    assert "labelled already" in tcm(*words, fails=True).err
    pd.DataFrame({"video": ["train00"], "label": "[watched]", "start": 0, "end": 5}).to_csv(tmp_path / "few.csv")
    tcm(*words[:3], 99, *words[4:], "--labels", tmp_path / "few.csv")
    assert not pd.read_csv(tmp_path / "next.csv")["video"].str.startswith("test").any()


def test_suggesting_from_videos_with_no_run(tmp_path):
    render_videos(tmp_path, {"pen": 2}, seconds=30)
    picked = package.suggest(tmp_path / "videos", 0.5, length=5)
    assert len(picked) == 6 and picked["video"].nunique() == 2 and picked["end"].max() <= 30
