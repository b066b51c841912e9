"Grad-CAM of trained models peaks on a generated object in a known place, and not on another that moves."

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_DETECTOR

from tcm.io.video import write_video
from tcm.train.detector import train_detector
from tcm.train.recognizer import train_recognizer
from tcm.viz.clips import clip_activation
from tcm.viz.gradcam import detection_activation


def scene(radii, random, side=48, cross=False):
    "A disc with these radii, and a square that drifts. Returns the frames, and the disc's place as fractions."
    disc = square = np.zeros(2)
    while np.hypot(*(disc - square)) < 0.45:
        disc, square = random.uniform(0.17, 0.83, (2, 2))
    grid, drift = (np.mgrid[:side, :side] + 0.5) / side, random.normal(size=2) * 0.04
    wall, away = random.uniform(30, 110, (8, 8, 3)).repeat(side // 8, 0).repeat(side // 8, 1), abs(grid.T - disc).T
    frames = []
    for time, radius in enumerate(radii):
        shape = (away.min(0) < 0.03) & (away.max(0) < radius) if cross else np.hypot(*away) < radius
        other = (abs(grid.T - square - drift * np.sin(time / 3)).T < 0.08).all(axis=0)
        frames.append(np.where((shape | other)[..., None], 220, wall))
    return np.array(frames, np.uint8), disc


def peaks_at(heat, place):
    "A point chosen at random would do so once in eight times."
    peak = np.unravel_index(int(heat.argmax()), heat.shape)[1:]
    return np.hypot(*((np.array(peak) + 0.5) / heat.shape[1:] - place)) < 0.2


def pulse(direction, count, random):
    return 0.03 + 0.1 * ((random.random() + direction * np.arange(count) / 8) % 1)


@pytest.mark.parametrize("backbone", ["small", pytest.param("convnext_tiny.in12k_ft_in1k", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_recognizer(tmp_path, backbone):
    random, moving = np.random.default_rng(0), backbone == "small"

    def example(label):
        return scene(pulse(2 * label - 1, 8, random), random) if moving else scene([0.11] * 8, random, 128, label)

    clips = pd.DataFrame({"video": [example(n % 2)[0] for n in range(96)], "label": ["a", "b"] * 48, "split": "train"})
    settings = {"epochs": 30} if moving else {"epochs": 1, "n_frames": 2}
    recognizer = train_recognizer(clips, tmp_path / "run", backbone=backbone, crop="full", **settings)
    tests = [example(n % 2) for n in range(20)]
    assert np.mean([peaks_at(clip_activation(recognizer, frames)[1], place) for frames, place in tests]) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["learn", "frozen"])
def test_a_detector(tmp_path, encoder):
    "The disc is there for a while in each video. The square always is."
    random, rows, places = np.random.default_rng(0), [], {}
    for number in range(50):
        start, radii = random.integers(4, 20), np.zeros(40)
        radii[start : start + 16] = pulse(1, 16, random) + 0.03
        frames, places[str(number)] = scene(radii, random, 64)
        write_video(tmp_path / f"videos/{number}.mp4", frames, 8)
        rows.append((str(number), "pulse", start / 8, start / 8 + 2, "train" if number < 40 else "test"))
    labels = pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"])
    detector = train_detector(
        tmp_path / "videos", labels, tmp_path / "run", encoder=encoder, crop="full", epochs=4, **SMALL_DETECTOR
    )
    hits = []
    for name in labels.query("split == 'test'")["video"]:
        best = detector.detect(video := tmp_path / f"videos/{name}.mp4", threshold=0).nlargest(1, "score").iloc[0]
        hits.append(peaks_at(detection_activation(detector, video, best)[1], places[name]))
    assert np.mean(hits) >= 0.8
