"The benchmarks' real annotation files, and every preset from training to its score on generated inputs."

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from generated_annotations import write_detection, write_recognition
from helpers import commands, encode, numbered, sets
from PIL import Image

from tcm.io.clips import read_list
from tcm.io.labels.read import read_labels
from tcm.metrics.protocols import choose_split, score_detections
from tcm.sampling import mirrored_classes

COUNTS = {
    "activitynet/anet_anno_action.json": (19_228, 22_152, 200),
    "charades/charades.json": (9_848, 66_500, 157),
    "charades/Charades_v1_test.csv": (1_863, 16_691, 157),
    "multithumos/multithumos.json": (413, 38_690, 65),
    "tsu/smarthome_CS_51.json": (536, 41_288, 51),
    "thumos14/thumos14.json": (412, 6_365, 20),
    "thumos14/thumos_gt.json": (410, 6_318, 20),
    "thumos14/annotation_test": (212, 3_358, 20),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_and_truth_against_itself(tcm, real_data, name):
    found = json.loads(tcm("check", real_data / "annotations" / name, "--json").out)
    dropped = sum(problem["message"].startswith("dropped") for problem in found["problems"])
    assert (found["videos"], found["segments"] + dropped, found["classes"]) == COUNTS[name]
    assert dropped < found["segments"] / 100
    labels = read_labels(real_data / "annotations" / name)
    _, videos = choose_split(labels)
    perfect = labels.segments[labels.segments["video"].isin(videos)].assign(score=1.0)
    for protocol in ("segments", "thumos14", "activitynet"):
        assert score_detections(labels, perfect, videos, protocol)["map"] == pytest.approx(100)


@pytest.fixture(params=["generated", pytest.param("real", marks=pytest.mark.slow)])
def annotations(request, tmp_path_factory):
    if request.param == "real":
        return request.getfixturevalue("real_data") / "annotations"
    write_detection(folder := tmp_path_factory.mktemp("annotations"))
    write_recognition(folder)
    return folder


def lay_out(annotations, preset, inputs, folder, monkeypatch):
    "Put the annotations where the benchmark guide has them. Returns the folder for inputs, and the guide's commands."
    monkeypatch.chdir(folder)
    Path("data", preset, inputs).mkdir(parents=True)
    for file in annotations.parent.glob("*.*"):
        shutil.copyfile(file, Path("data", preset, file.name))
    return Path("data", preset, inputs), [
        words[1:] for words in commands("guides/benchmarks") if f"runs/{preset}" in words
    ]


# The annotations, the steps in a video of this duration, and the protocol.
DETECTION = {
    "activitynet": ("activitynet/anet_anno_action.json", lambda duration: 100, "activitynet"),
    "thumos14": ("thumos14/thumos14.json", lambda duration: (30 * duration - 12) / 4, "thumos14"),
    "charades": ("charades/charades.json", lambda duration: 3 * duration, "every-step"),
    "tsu": ("tsu/smarthome_CS_51.json", lambda frames: frames / 16, "every-step"),
    "multithumos": ("multithumos/multithumos.json", lambda duration: 2 * duration, "every-step"),
}
NARROW = sets(width=8, fused_width=8, depth=1, ie_pairs=1, head_widths=(8, 8), batch_size=2, updates_per_epoch=2)


@pytest.mark.parametrize(
    "preset, size",
    [
        *((name, NARROW) for name in DETECTION),
        pytest.param("activitynet", sets(batch_size=1, updates_per_epoch=1), marks=pytest.mark.slow),
    ],
)
def test_detection_presets(tcm, annotations, tmp_path, monkeypatch, preset, size):
    name, steps_in, protocol = DETECTION[preset]
    labels, random = read_labels(path := annotations / name), np.random.default_rng(0)
    features, (train, *others) = lay_out(path, preset, "features", tmp_path, monkeypatch)
    for _, rows in labels.segments.groupby("split"):
        videos = rows["video"][rows["label"] == labels.segments["label"].mode()[0]].unique()
        for video in sorted(videos, key=labels.durations.get)[:3]:
            values = random.normal(size=(round(steps_in(labels.durations[video])), 12))
            if preset == "activitynet":
                pd.DataFrame(values).add_prefix("f").to_csv(features / f"{video}.csv", index=False)
            elif preset == "multithumos":
                with h5py.File(features / "all.h5", "a") as file:
                    file[video] = values
            else:
                np.save(features / f"{video}.npy", values if preset == "thumos14" else values[:, None, None])
    result = json.loads(tcm(*train, "--epochs", 1, *size).out)
    assert (result["protocol"], result["split"], result["videos"]) == (protocol, "test", 3)

    tcm("detect", f"runs/{preset}", features, "--out", "all.json", "--all", "--frame-scores", "steps")
    again = (
        ["steps"]
        if protocol == "every-step"
        else ["all.json", "--protocol", "segments", "--tiou", ",".join(result["map_by_tiou"])]
    )
    assert json.loads(tcm("evaluate", f"runs/{preset}", *again, "--json").out)["map"] == pytest.approx(
        result["map"], abs=0.5
    )
    scores = {
        file.stem: [{"label": labels.segments["label"].mode()[0], "score": 1}] for file in Path("steps").glob("*.csv")
    }
    for video in scores:
        duration = labels.durations[video] / (20 if preset == "tsu" else 1)
        assert pd.read_csv(f"steps/{video}.csv")["time"].iloc[-1] == pytest.approx(duration, abs=1.3)
    Path("classes.json").write_text(json.dumps({"results": scores}))
    for command in others:
        tcm(*command)


RECOGNITION = {
    "finegym99": ("finegym/gym99_val_element.txt", 8_521, 99),
    "sthv1": ("sthv1/something-something-v1-validation.csv", 11_522, 174),
    "kinetics400": ("kinetics400/kinetics-400_val.csv", 19_906, 400),
}


@pytest.mark.parametrize("preset", RECOGNITION)
def test_counts_of_clips(real_data, preset):
    name, n_clips, n_classes = RECOGNITION[preset]
    table = read_list(real_data / "annotations" / name)
    assert (len(table), table["label"].nunique()) == (n_clips, n_classes)


@pytest.mark.parametrize("preset", RECOGNITION)
@pytest.mark.slow
def test_recognition_presets(tcm, annotations, tmp_path, monkeypatch, preset):
    table = read_list(path := annotations / RECOGNITION[preset][0])
    videos, (train,) = lay_out(path, preset, "videos", tmp_path, monkeypatch)
    chosen = table[table["label"].isin(table["label"].unique()[:2])].groupby("label").head(3)
    lines, held_out = path.read_text("utf-8").splitlines(), chosen.groupby("label").cumcount() == 2
    for file, split, rows in [(train[1], "train", chosen[~held_out]), (train[2], "val", chosen[held_out])]:
        kept = lines[: preset == "kinetics400"] + [lines[row - 1].replace(",val,", f",{split},") for row in rows.index]
        Path(file).write_text("\n".join(kept))
    for first, video in enumerate(chosen["video"]):
        if preset == "sthv1":
            (videos / video).mkdir()
            for number in range(1, 11):
                Image.fromarray(numbered(first + number)).save(videos / video / f"{number:05}.jpg")
        else:
            encode(videos / f"{video}.mp4", map(numbered, range(first, first + 70)))
    result = json.loads(tcm(*train, "--epochs", 1, *sets(pretrained=False, size=32, batch_size=16)).out)
    said = tcm("classify", f"runs/{preset}", videos, "--labels", train[2], "--out", "named.csv", "--json")
    assert json.loads(said.out) == result and result["clips"] == 2


def test_something_something_flips(real_data):
    classes = (real_data / "annotations/sthv1/something-something-v1-labels.csv").read_text().splitlines()
    swaps = {own: other for own, other in enumerate(mirrored_classes(classes)) if own != other}
    # Class 104 pulls something "right out", so it is left unflipped, which does no harm.
    assert swaps == {2: 4, 4: 2, 30: 41, 41: 30, 52: 66, 66: 52, 104: None}
