"Cross-validation, a second rater, and starting from an earlier run."

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FIXTURES, KILL, QUICK, sets, stop

from tcm.core.errors import InputError
from tcm.core.files import read_config
from tcm.core.run import Run
from tcm.generated import generate_features, render_videos
from tcm.inference.detector import Detector
from tcm.inference.evaluate import evaluate
from tcm.inference.recognizer import Recognizer
from tcm.io.labels.table import Labels
from tcm.io.splits import Splitting, assign_splits
from tcm.train import members
from tcm.train.detector import detector_learner


@pytest.fixture
def labels(generated):
    return pd.read_csv(generated / "labels.csv")


@pytest.fixture
def train(tcm, generated, tmp_path):
    def run(labels, name, *more, inputs=generated / "features", fails=False):
        labels.to_csv(tmp_path / "labels.csv", index=False)
        return tcm("train", inputs, tmp_path / "labels.csv", "--out", tmp_path / name, "--rate", 5, *more, fails=fails)

    return run


def plan_of(run):
    return pd.DataFrame(Run(run).open("detector")["folds"]["plan"], columns=["video", "start", "end", "fold"])


@pytest.fixture
def learned_from(monkeypatch):
    "The stretches that each fold's model was given."
    seen, real = [], members.fit

    def spy(learn, run):
        seen.append(learn.dataset.table.query("label == '[watched]'"))
        real(learn, run)

    monkeypatch.setattr(members, "fit", spy)
    return seen


def test_folds_by_group(tcm, train, labels, generated, tmp_path, learned_from):
    labels["Animal"] = labels["video"].str[-1].astype(int) // 2
    said = train(labels, "run", "--folds", 3, "--group", "animal", *QUICK).err
    plan, run = plan_of(tmp_path / "run"), Run(tmp_path / "run")
    assert sorted(plan["video"]) == sorted(run.seen()) == sorted(set(labels.query("split != 'test'")["video"]))
    assert (plan.groupby(plan["video"].str[-1].astype(int) // 2)["fold"].nunique() == 1).all()
    for fold, stretches in enumerate(learned_from, start=1):
        assert set(stretches["video"]) == set(plan["video"][plan["fold"] != fold])
    assert len(learned_from) == 3 and "share a group" in said and not (run.folder / Run.CACHE).exists()
    result = evaluate(run.folder, generated / "features")
    assert (result["videos"], result["out_of_fold"]["videos"]) == (2, 10)
    assert "10 out-of-fold videos" in tcm("evaluate", run.folder, generated / "features").out
    tcm("report", run.folder, generated / "features", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("Scores for a paper") == 2 and "95% intervals over the 10\nvideos" in page


def test_folds_by_time(tcm, train, labels, generated, tmp_path, learned_from):
    train(labels.query("video == 'train00'").drop(columns="split"), "run", "--folds", 3, *QUICK)
    plan, found = plan_of(tmp_path / "run"), pd.read_csv(tmp_path / "run/folds/detections.csv")
    assert [0, *plan["end"]] == [*plan["start"], 60] and plan["fold"].tolist() == [1, 2, 3]
    for block, stretches in zip(plan.itertuples(), learned_from, strict=True):
        assert ((stretches["end"] <= block.start) | (stretches["start"] >= block.end)).all()
        own = found[found["fold"] == block.fold]
        assert own["start"].min() > block.start - 0.2 and own["end"].max() < block.end + 0.2
    result = json.loads(tcm("evaluate", tmp_path / "run", generated / "features", "--json").out)
    assert result["split"] == "out-of-fold" and len(result["agreement"]["intervals"]["kappa"]) == 2


def test_folds_that_cannot_be_made(train, labels):
    for more, message in {
        ("--folds", 1): "from 2 to 50",
        ("--folds", 10**6): "from 2 to 50",
        ("--group", "split"): "--group needs it",
        ("--folds", 2, "--group", "animal"): "no column named animal",
        ("--folds", 2, "--group", "cage"): "all linked",
    }.items():
        assert message in train(labels.assign(cage=1), "run", *more, *QUICK, fails=True).err


def test_folds_refuse_an_extractor_that_has_seen_them():
    labels = Labels.of([("row 2", "a", "dig", 0, 1), ("row 3", "b", "dig", 0, 1)])
    with pytest.raises(InputError, match="extractor was trained on it"):
        assign_splits(labels, {"a": "1", "b": "2"}, Splitting(extractor_saw={"a 0-1": "1"}, folds=True))


@pytest.mark.slow
def test_folds_resume(tcm, generated, tmp_path):
    arguments = [
        "train",
        generated / "features",
        generated / "labels.csv",
        "--rate",
        5,
        "--folds",
        2,
        *QUICK,
        "--resume",
    ]
    tcm(*arguments, "--out", tmp_path / "whole")
    stop(17, KILL, *arguments, "--out", tmp_path / "broken")
    assert (tmp_path / "broken" / Run.CACHE / "fold-2").exists() and not Run(tmp_path / "broken").is_finished()
    assert "folds was 2" in tcm(*arguments, "--folds", 3, "--out", tmp_path / "broken", fails=True).err
    tcm(*arguments, "--out", tmp_path / "broken")
    whole, broken = (pd.read_csv(tmp_path / name / "folds/detections.csv") for name in ("whole", "broken"))
    pd.testing.assert_frame_equal(whole, broken, atol=1e-3)


def test_one_rater_against_another(tcm, tmp_path):
    rows = ["a,first,dig,0,4", "a,second,dig,0,3", "a,second,dig,6,7", "a,second,[watched],0,10", "a,first,dig,12,15"]
    (sheet := tmp_path / "labels.csv").write_text("\n".join(["video,rater,label,start,end", *rows, "b,second,dig,0,1"]))
    printed = tcm("evaluate", sheet, sheet, "--rater", "first", "--against", "second", "--json")
    result, chance = json.loads(printed.out), 0.4 * 0.4 + 0.6 * 0.6
    assert (result["videos"], result["precision"], result["recall"], result["frame_f1"]) == (1, 100, 50, 75)
    assert result["kappa"] == pytest.approx((0.8 - chance) / (1 - chance)) and "left out: b" in printed.err
    assert (
        "no rater or observation named third"
        in tcm("evaluate", sheet, sheet, "--rater", "first", "--against", "third", fails=True).err
    )


def test_a_new_class_leaves_the_old_ones_as_they_were(run, generated, labels):
    extra = labels.query("label == 'flash'").assign(label="blink")
    learn = detector_learner(generated / "features", pd.concat([labels, extra]), from_run=run)
    before, features = Detector.load(run), torch.randn(1, 24, 40)
    assert learn.dataset.classes == ["belt", "blink", "fall", "flash", "rise"] and learn.schedule.epochs < 8
    old, new = before.model(features), learn.model.eval()(features)
    torch.testing.assert_close(new.step_classes[:, [0, 2, 3, 4]], old.step_classes)
    torch.testing.assert_close(new.anchor_classes[..., [0, 2, 3, 4]], old.anchor_classes)


def test_new_videos_are_drawn_more_often(run, generated, labels):
    inputs = {video: np.load(generated / f"features/{video}.npy") for video in labels["video"].unique()}
    inputs["new"] = inputs["train00"] + 0.1
    labels = pd.concat([labels, labels.query("video == 'train00'").assign(video="new")])
    batches, random = detector_learner(inputs, labels, from_run=run).dls.train.dataset, np.random.default_rng(0)
    assert np.mean([batches.placer(random)[0] == "new" for _ in range(2000)]) == pytest.approx(3 / 11, abs=0.03)


def test_test_videos_stay_out_through_the_generations(train, run, labels, generated, tmp_path):
    inputs, brief = shutil.copytree(generated / "features", tmp_path / "features"), sets(epochs=1, updates_per_epoch=2)
    said = train(labels.query("video != 'test01'").assign(split="train"), "second", "--from", run, *brief).err
    assert "test00: it stays a test video" in said
    (inputs / "test01.npy").rename(inputs / "renamed.npy")
    unsplit = labels.drop(columns="split").replace("test01", "renamed")
    train(unsplit, "third", "--from", tmp_path / "second", *brief, inputs=inputs)
    assert sorted(Run(tmp_path / "third").videos().query("split == 'test'").index) == ["renamed", "test00"]
    leaky = labels.assign(split=labels["split"].mask(labels["video"] == "train00", "test"))
    assert (
        "train00: it is held out, but the earlier run" in train(leaky, "fourth", "--from", run, *brief, fails=True).err
    )


@pytest.fixture
def fold_configs(monkeypatch):
    "The config of each fold's run, and the fingerprints that it trained on."
    configs, real = [], members.fit

    def spy(learn, run):
        real(learn, run)
        configs.append(read_config(run.folder, "detector") | {"videos": set(run.seen())})

    monkeypatch.setattr(members, "fit", spy)
    return configs


def animals(labels):
    "Six animals, each in two videos."
    return labels.drop(columns="split").assign(animal=pd.factorize(labels["video"], sort=True)[0] // 2)


def test_folds_start_as_the_delivered_model_does(train, labels, tmp_path, fold_configs):
    labels, brief = animals(labels), sets(epochs=1, updates_per_epoch=2)
    known = labels[labels["video"].isin(["test00", "train00", "train02"])]  # one video each of three animals
    train(known, "first", "--folds", 2, "--group", "animal", *QUICK)
    fold_configs.clear()
    train(labels, "second", "--from", tmp_path / "first", "--folds", 2, *brief)
    assert set(plan_of(tmp_path / "second")["video"]) == set(labels.query("animal > 2")["video"])
    for config in fold_configs:
        assert config["model"]["width"] == 16 and config["videos"] > set(labels.query("animal <= 2")["video"])
    fold_configs.clear()
    said = train(labels.query("animal <= 2"), "third", "--from", tmp_path / "first", "--folds", 2, *brief).err
    widths = {config["model"]["width"] for config in [*fold_configs, Run(tmp_path / "third").open("detector")]}
    assert "starts afresh" in said and len(fold_configs) == 2 and len(widths) == 1 and widths != {16}


def test_groups_are_handed_down(train, labels, tmp_path):
    labels, brief = animals(labels), sets(epochs=1, updates_per_epoch=1)
    first = labels[labels["video"].isin(labels.groupby("animal")["video"].min()[:4])]
    train(first, "first", "--folds", 2, "--group", "animal", *QUICK)
    train(first.query("animal == 0").drop(columns="animal"), "second", "--from", tmp_path / "first", *brief)
    train(labels.query("video not in @first.video"), "third", "--from", tmp_path / "second", *brief)
    tested = set(Run(tmp_path / "third").tested())
    assert tested in [set(labels.query(f"animal == {animal}")["video"]) for animal in (4, 5)]


def test_lineage_is_kept_by_content(train, labels, generated, tmp_path):
    "Two runs learn different files of one name, and a third is given each as a test video."
    brief, inputs = sets(epochs=1, updates_per_epoch=1), shutil.copytree(generated / "features", tmp_path / "inputs")
    for video, name, more in [("train00", "A", QUICK), ("train01", "B", ["--from", tmp_path / "A", *brief])]:
        shutil.copy(inputs / f"{video}.npy", inputs / "a.npy")
        train(labels.query("video == @video").assign(video="a"), name, *more, inputs=inputs)
    for video in ("train00", "train01"):
        leaky = labels.assign(split=np.where(labels["video"] == video, "test", "train"))
        assert f"{video}: it is held out" in train(leaky, "C", "--from", tmp_path / "B", *brief, fails=True).err


def test_folds_keep_the_class_weights(train, labels, fold_configs):
    labels = labels.query("label != 'fall' or video == 'train00'")
    train(labels, "run", "--folds", 2, *QUICK, *sets(class_weights=(1, 2, 3, 4)))
    assert sorted(config["recipe"]["class_weights"] for config in fold_configs) == [[1, 2, 3, 4], [1, 3, 4]]


def test_corrected_detections_train_but_are_no_fair_test(tcm, train, labels, generated, tmp_path):
    labels = labels.drop(columns="split").assign(from_model=labels["split"] == "train")
    train(labels, "drawn", *QUICK)
    assert 0 < len(tested := Run(tmp_path / "drawn").tested()) == sum(not name.startswith("train") for name in tested)
    train(labels, "folds", "--folds", 2, *QUICK)
    result = evaluate(tmp_path / "folds", generated / "features")
    assert (result["videos"], result["fair"]) == (4, True) and plan_of(tmp_path / "folds")["video"].nunique() == 12
    assert "cannot be scored" in train(labels.assign(from_model=True), "all", *QUICK).err
    train(labels.assign(from_model=True), "unfair", "--folds", 2, *QUICK)
    assert "NOT A FAIR SCORE" in tcm("evaluate", tmp_path / "unfair", generated / "features").out


@pytest.mark.parametrize("suffix", ["eaf", "boris"])
def test_untouched_detections_are_not_truth(tcm, run, generated, tmp_path, suffix):
    tcm("detect", run, generated / "features", "--out", tmp_path / f"found/a.{suffix}")
    tcm("train", generated / "features", tmp_path / "found", "--out", tmp_path / "run", "--rate", 5, fails=True)
    tcm("evaluate", tmp_path / "found", tmp_path / "found", "--split", "all", fails=True)
    expected = evaluate(run, generated / "features")["agreement"]["kappa"]
    assert evaluate(run, tmp_path / "found")["kappa"] == pytest.approx(expected, abs=0.001)


def test_what_an_earlier_run_cannot_change(train, run, labels, tmp_path):
    assert "keeps the earlier run's width" in train(labels, "a", "--from", run, "--set", "width=32", fails=True).err
    assert "holds a recognizer" in train(labels, "a", "--from", FIXTURES / "recognizer-v1", fails=True).err
    generate_features(tmp_path / "other", {"train": 8, "val": 2, "test": 2})
    for path in (tmp_path / "other/features").iterdir():
        np.save(path, np.load(path)[:, :5])
    assert "have 5 channels" in train(labels, "a", "--from", run, inputs=tmp_path / "other/features", fails=True).err


@pytest.mark.parametrize("kind", ["learned", "version 1"])
def test_from_on_videos(tcm, tmp_path, kind):
    render_videos(tmp_path / "new", {"train": 2}, seconds=16)
    for number in range(2):
        (tmp_path / f"new/videos/train0{number}.mp4").rename(tmp_path / f"new/videos/pen0{number}.mp4")
    (sheet := tmp_path / "new/labels.csv").write_text(sheet.read_text().replace("train0", "pen0"))
    inputs, earlier = ("train", tmp_path / "new/videos", sheet), FIXTURES / "detector-v1"
    if kind == "learned":
        tcm(*inputs, "--out", earlier := tmp_path / "first", *sets(frame_size=32, encoder_widths=(8,)), *QUICK)
    tcm(*inputs, "--out", tmp_path / "run", "--from", earlier, *sets(epochs=1, updates_per_epoch=1, learning_rate=1e-9))
    before, after = (
        Detector.load(run).frame_scores(FIXTURES / "scene.mp4")["scene"] for run in (earlier, tmp_path / "run")
    )
    shared = sorted({*before} & {*after})
    assert shared and (before[shared] - after[shared]).abs().mean(axis=None) < 0.03


def test_from_on_clips(tcm, clips, tmp_path):
    fewer = shutil.copytree(clips, tmp_path / "fewer", ignore=shutil.ignore_patterns("shrink once"))
    tcm("train-clips", fewer, "--out", tmp_path / "first", "--backbone", "small", "--epochs", 1)
    shutil.copytree(clips, more := tmp_path / "more", ignore=shutil.ignore_patterns("test"))
    shutil.copytree(clips / "test", more / "train", dirs_exist_ok=True)
    said = tcm(
        "train-clips", more, "--out", tmp_path / "run", "--from", tmp_path / "first", "--set", "learning_rate=1e-9"
    ).err
    assert "new classes shrink once" in said and "stays a test video" in said
    assert not set(Run(tmp_path / "first").tested().values()) & set(Run(tmp_path / "run").seen().values())
    before, after = (Recognizer.load(tmp_path / name).model.head[1].weight for name in ("first", "run"))
    torch.testing.assert_close(after[1:], before, atol=1e-5, rtol=0)
    tcm("train-clips", clips, "--out", tmp_path / "old", "--from", FIXTURES / "recognizer-v1", "--epochs", 1)
    assert len(Recognizer.load(tmp_path / "old").classes) == 6
