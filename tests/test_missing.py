"Missing footage is not watched, and an input unlike the training ones is called so."

import av
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FIXTURES, SMALL_DETECTOR, encode

from tcm.generated import render_videos
from tcm.inference.detector import Detector
from tcm.inference.evaluate import evaluate
from tcm.inference.summarise import summarise
from tcm.io.dataset import check
from tcm.io.detections import write_frame_scores
from tcm.io.result_files import read_results
from tcm.io.video import write_video
from tcm.train.detector import detector_learner, train_detector


def pictures(path, **size):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24", **size) for frame in file.decode(video=0)]


def overlap(found, start, end):
    return (found["end"].clip(start, end) - found["start"].clip(start, end)).sum()


def record_of(found):
    (record,) = read_results(found).records.values()
    return record


@pytest.mark.parametrize("kind", ["gap", "black", "frozen"])
def test_twenty_seconds_with_no_picture(tcm, tmp_path, kind):
    scene = pictures(FIXTURES / "scene.mp4")[:100]
    between = {"gap": [], "black": [0 * scene[0]] * 200, "frozen": [scene[-1]] * 200}[kind]
    times = np.delete(np.arange(400), slice(100, 300) if kind == "gap" else []) / 10
    encode(tmp_path / "a.mp4", scene + between + scene, times=times, options={"g": "999"})
    said = tcm("detect", FIXTURES / "learned-v2", tmp_path / "a.mp4", "--out", tmp_path / "found.csv").err
    watched = summarise(tmp_path / "found.csv")["watched_seconds"]
    if kind == "frozen":
        assert "may be frozen: a" in said and watched.tolist() == [pytest.approx(40, abs=0.2)] * 4
        return
    assert "missing: a (10 to 30 s)" in said and watched.tolist() == [pytest.approx(20, abs=0.2)] * 4
    assert overlap(Detector.load(FIXTURES / "learned-v2").detect(tmp_path / "a.mp4", threshold=0), 10.1, 29.9) == 0
    labels = pd.DataFrame({"video": ["a"], "label": "dig", "start": 32, "end": 38})
    assert summarise(labels, tmp_path / "a.mp4")["watched_seconds"].item() == pytest.approx(20, abs=0.2)
    assert check(inputs=tmp_path / "a.mp4")["watched_seconds"] == pytest.approx(20, abs=0.2)


def test_a_black_video_has_no_detections_and_no_totals(tmp_path):
    write_video(tmp_path / "black.mp4", [np.zeros((48, 48, 3), np.uint8)] * 80, 10)
    found = Detector.load(FIXTURES / "frozen-v2").detect(tmp_path / "black.mp4")
    assert found.empty and record_of(found).status == "unfamiliar" and summarise(found).empty


@pytest.fixture(scope="module")
def pairs():
    "Generated tracks of two animals of three points. The first one now and then runs."
    random, tracks, rows = np.random.default_rng(0), {}, []
    for video in "abcdef":
        speeds = np.full((1200, 2, 1), 1.5)
        for start in np.arange(30, 1150, 100) + random.integers(30, size=12):
            speeds[start : start + 30, 0] = 8
            rows.append((video, "run", start / 10, start / 10 + 3, "test" if video == "f" else "train"))
        angles = random.normal(0, 0.15, (1200, 2)).cumsum(axis=0)
        headings = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        centres = 3000 + (headings * speeds).cumsum(axis=0)
        points = centres[:, :, None] + np.array([30, 10, -30])[:, None] * headings[:, :, None]
        tracks[video] = random.normal(points, 0.3)
    return tracks, pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"])


@pytest.mark.parametrize("shape", [(-1, 2, 3, 2), (-1, 12)], ids=["declared", "plain columns"])
def test_a_lost_animal_is_not_watched(pairs, tmp_path, shape):
    tracks, labels = {video: own.copy() for video, own in pairs[0].items()}, pairs[1]
    for video in "af":
        tracks[video][200:280, 1] = tracks[video][600:900, 1] = np.nan  # for 8 s, and for 30 s
    inputs = {video: own.reshape(shape) for video, own in tracks.items()}
    settings = {"rate": 10, "time_axis": 0, "epochs": 1, "updates_per_epoch": 10} | SMALL_DETECTOR
    pieces = detector_learner(inputs, labels, validation=0, **settings).dls.train.dataset.placer.features.durations()
    assert [pieces["a/0"], pieces["a/1"], pieces["b"]] == pytest.approx([60, 30, 120], abs=0.3)
    detector = train_detector(inputs, labels, tmp_path, **settings)
    found = detector.detect({"f": inputs["f"]}, threshold=0)
    assert overlap(found, 60, 90) == 0 < overlap(found, 20, 28) and record_of(found).missing == [[60, 90]]
    assert evaluate(tmp_path, inputs)["agreement"]["seconds"] == 90
    tracks["f"][:, 1] = np.nan
    assert summarise(detector.detect({"f": tracks["f"].reshape(shape)})).empty


def test_a_missing_start_is_blank_and_moves_no_clock(tcm, run, generated, tmp_path):
    inputs = {video: np.load(generated / f"features/{video}.npy") for video in ("test00", "test01")}
    inputs["test00"][:100] = np.nan
    found = Detector.load(run).detect(inputs)
    table = summarise(found, bin_seconds=30).query("video == 'test00' and bin_start == 0")
    assert table["watched_seconds"].tolist() == [10] * 4
    assert table["latency_seconds"].min() == found.query("video == 'test00'")["start"].min()
    for video, scores in Detector.load(run).frame_scores(inputs).items():
        write_frame_scores(tmp_path, video, scores)
    assert pd.read_csv(tmp_path / "test00.csv")["belt"].isna().sum() == 100
    assert evaluate(run, tmp_path)["map"] == pytest.approx(evaluate(run, inputs, protocol="centres")["map"], abs=0.01)


def test_poses_at_twice_the_rate_are_unfamiliar(pairs, tmp_path):
    tracks, labels = pairs
    detector = train_detector(tracks, labels, tmp_path, rate=10, epochs=1, updates_per_epoch=1, **SMALL_DETECTOR)
    doubled = tracks["f"].repeat(2, axis=0)
    doubled[1:-1:2] = (tracks["f"][:-1] + tracks["f"][1:]) / 2
    assert record_of(detector.detect(tracks["f"])).status == "ok"
    assert record_of(detector.detect(doubled)).status == "unfamiliar"


def test_every_command_names_an_unfamiliar_input(tcm, run, generated, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    np.save(folder / "test00.npy", np.load(generated / "features/test00.npy"))
    np.save(folder / "test01.npy", np.load(generated / "features/test01.npy")[:, ::-1])
    out, page = tmp_path / "found.csv", tmp_path / "report.html"
    commands = [("detect", run, folder, "--out", out), ("summarise", out, "--out", tmp_path / "totals.csv")]
    commands += [("evaluate", run, out), ("evaluate", run, folder), ("report", run, folder, "--out", page)]
    for command in commands:
        assert "by eye: test01 (it is unlike" in tcm(*command).err
    assert "by eye: test01" in page.read_text("utf-8")
    assert pd.read_csv(tmp_path / "found.videos.csv")["status"].tolist() == ["ok", "unfamiliar"]


def test_an_older_run_says_that_it_cannot_tell(tcm, tmp_path):
    assert "not checked" in tcm("detect", FIXTURES / "poses-v2", FIXTURES / "hen.csv", "--out", tmp_path / "a.csv").err
    assert "not checked" in tcm("summarise", tmp_path / "a.csv", "--out", tmp_path / "totals.csv").err


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["learn", "frozen"])
def test_other_scenes_are_unfamiliar(tmp_path, encoder):
    labels = render_videos(tmp_path, {"train": 6, "test": 4})
    detector = train_detector(tmp_path / "videos", labels, tmp_path / "run", encoder=encoder, epochs=2)
    write_video(
        tmp_path / "videos/upside.mp4", [own[::-1].copy() for own in pictures(tmp_path / "videos/test00.mp4")], 10
    )
    noise = torch.nn.functional.interpolate(torch.rand(1, 3, 20, 6, 6), (200, 48, 48), mode="trilinear")[0]
    write_video(tmp_path / "videos/unrelated.mp4", (255 * noise).byte().permute(1, 2, 3, 0).contiguous().numpy(), 10)
    records = read_results(detector.detect(tmp_path / "videos")).records
    assert {video for video, record in records.items() if record.status != "ok"} == {"upside", "unrelated"}
