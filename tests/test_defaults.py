"The settings that the data decide, the probe, and what counts as a pose. All data is generated."

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pytest

from tcm.core.migrations import migrate
from tcm.features import Clock, Features, Scaler
from tcm.frontends.arrays import Arrays
from tcm.frontends.scalers import scaler_from_config
from tcm.frontends.skeleton import unnamed_skeleton
from tcm.metrics.frames import paint
from tcm.recipe.defaults import detector_defaults
from tcm.recipe.probe import labelled_steps, probe_skill, sample_stretches
from tcm.train.detector import detector_learner

RATE, STEPS = 5, 600


@pytest.fixture
def random():
    return np.random.default_rng(0)


def drift(random, channels, n_steps=STEPS):
    return random.normal(size=(n_steps, channels)).cumsum(axis=0)


def tracks(random, animals=1, axes=2, likelihood=True, lost=np.nan):
    "Four points an animal, with jitter, gaps and wild jumps."
    columns = []
    for _ in range(animals):
        centre, sure = 500 + 300 * np.sin(drift(random, axes) / 30), 0.7 + 0.2 * np.sin(drift(random, 1) / 5)
        heading = np.sin(drift(random, 1) / 10 + np.arange(axes) * np.pi / 2)
        for along in (30, 10, -10, -30):
            point = random.normal(centre + along * heading, 2)
            point[random.random(STEPS) < 0.01] = random.uniform(0, 1000, axes)
            point[np.repeat(random.random(STEPS // 10) < 0.2, 10)] = lost
            columns += [point, random.normal(sure, 0.02)][: 1 + likelihood]
    return np.hstack(columns)


def labelled(random, n_videos, values):
    "Videos of 120 s with ten actions each. `values` makes one video's features from its `(steps, 2)` labels."
    features, tables = {}, []
    for video in map(str, range(n_videos)):
        starts = np.arange(0, 120, 12) + random.uniform(0, 6, 10)
        tables.append(pd.DataFrame({"video": video, "label": ["a", "b"] * 5, "start": starts, "end": starts + 4.5}))
        shown = paint(tables[-1], Clock(RATE).centres(STEPS), ["a", "b"])
        features[video] = Features(values(shown).astype(np.float32), Clock(RATE))
    return features, pd.concat(tables, ignore_index=True)


def gaussian(random, n_videos, channels, strength):
    means = strength * random.normal(size=(2, channels))
    return labelled(random, n_videos, lambda shown: random.normal(shown @ means))


@pytest.mark.parametrize("lost", [np.nan, 0])
@pytest.mark.parametrize("animals", [1, 2])
@pytest.mark.parametrize(("axes", "likelihood"), [(2, False), (2, True), (3, False), (3, True)])
def test_tracked_points_are_found(random, animals, axes, likelihood, lost):
    samples = [tracks(random, animals, axes, likelihood, lost) for _ in range(4)]
    skeleton = unnamed_skeleton(samples)
    channels = np.arange(samples[0].shape[1]).reshape(animals, 4, -1)
    assert skeleton.points == channels[..., :axes].tolist() and bool(skeleton.confidences) == likelihood


def test_a_frame_counter_before_the_points(random):
    skeleton = unnamed_skeleton([np.c_[np.arange(STEPS), tracks(random)] for _ in range(4)])
    assert skeleton.points == [[[1, 2], [4, 5], [7, 8], [10, 11]]]


@pytest.mark.parametrize("channels", [1, 4, 12, 64])
@pytest.mark.parametrize("kind", ["noise", "sensors", "sensors with one cause", "network", "constant", "missing"])
def test_other_features_are_not_points(random, kind, channels):
    weights = random.normal(size=(8, channels))
    make = {
        "noise": lambda: random.normal(size=(STEPS, channels)),
        "sensors": lambda: 500 + drift(random, channels),
        "sensors with one cause": lambda: drift(random, channels) + 3 * drift(random, 1),
        "network": lambda: (np.sin(drift(random, 8) / 5) @ weights).clip(min=0),
        "constant": lambda: np.ones((STEPS, channels)),
        "missing": lambda: np.full((STEPS, channels), np.nan),
    }
    assert unnamed_skeleton([make[kind]() for _ in range(4)]) is None


def test_motion_follows_the_evidence_unless_it_is_given(random):
    weak, poses = gaussian(random, 4, 64, 0.1), labelled(random, 4, lambda _: tracks(random))
    assert [detector_learner(*data).dataset.frontend.kind for data in (weak, poses)] == ["arrays", "poses"]
    assert detector_learner(*poses, motion=False).dataset.frontend.kind == "arrays"
    assert [detector_defaults(*weak, given)["motion"] for given in ({}, {"motion": True})] == [False, True]


def test_the_log_says_when_pose_features_are_on(random, caplog):
    features, segments = labelled(random, 4, lambda _: tracks(random, animals=2))
    with caplog.at_level(logging.INFO, "tcm"):
        detector_learner(features, segments)
    assert caplog.text.count("2 animals of 4 tracked points") == 1


@pytest.mark.parametrize("n_videos", [1, 6])
@pytest.mark.parametrize("smooth", [False, True])
def test_the_probe_reads_nothing_from_wide_noise(random, n_videos, smooth):
    def noise(_):
        return drift(random, 2048) if smooth else random.normal(size=(STEPS, 2048))

    features, segments = labelled(random, n_videos, noise)
    skill = probe_skill(*labelled_steps(sample_stretches(features), segments, 0.5))
    assert abs(skill.mean()) < 0.1


def test_the_recipe_does_not_depend_on_how_clear_the_actions_are():
    faint, clear = (detector_defaults(*gaussian(np.random.default_rng(0), 4, 64, own), {}) for own in (0, 2))
    assert faint == clear and clear["optimizer"] == "muon"


def test_a_few_channels_get_their_speeds(random):
    widths = [detector_learner(*gaussian(random, 4, channels, 1)).model.in_channels for channels in (6, 64)]
    assert widths == [12, 64]


def test_effort_sets_the_length_and_the_members_unless_they_are_given(random):
    data = gaussian(random, 4, 8, 1)
    chosen = [detector_defaults(*data, {"effort": effort}) for effort in ("quick", "normal", "best")]
    assert [(own["epochs"], own["members"]) for own in chosen] == [(7, 1), (12, 1), (18, 3)]
    assert detector_defaults(*data, {"effort": "best", "epochs": 2})["epochs"] == 2


def test_settings_agree_with_what_is_given(random):
    data = gaussian(random, 4, 8, 1)
    assert detector_defaults(*data, {})["step"] == 4.5 / 9
    chosen = detector_defaults(*data, {"stride": 1, "window": 32, "dropout": 0, "seed": 3})
    assert (chosen["step"], chosen["longest_anchor"], chosen["batch_size"], chosen["dropout"]) == (1 / RATE, 24, 16, 0)
    assert "seed" not in chosen


class Huge(Mapping):
    "Ten thousand videos of 20 GB each, which take no memory until they are copied."

    def __getitem__(self, video):
        return Features(np.broadcast_to(np.float32(1), (10**8, 50)), Clock(RATE))

    def __iter__(self):
        return map(str, range(len(self)))

    def __len__(self):
        return 10_000


def test_a_set_larger_than_memory_is_sampled():
    segments = pd.DataFrame({"video": ["0"], "label": "a", "start": 0, "end": 9})
    assert detector_defaults(Huge(), segments, {})["epochs"] == 12
    assert Arrays().fit_scaler(Scaler(50), Huge(), {"motion": False}).mean == [1] * 50


@pytest.mark.parametrize("motion", [False, True])
def test_a_version_1_scaler_gives_its_old_inputs(motion):
    values = np.array([[0, 0, 3, 4, 1], [0, 0, np.nan, 8, 1], [0, 0, 9, 12, 5]])
    filled, flag = np.nan_to_num(values, nan=6), [[0], [1], [0]]
    # Three speeds, one distance, and its change.
    derived = np.sqrt([[0, 0, 0, 5, 0], [0, 5, 0, 10, 5], [0, 5, 4, 15, 5]])
    inputs = np.hstack([filled, derived, flag] if motion else [filled, flag])
    config = {"channels": 5, "mean": [1] * inputs.shape[1], "spread": [2] * inputs.shape[1], "flagged": [2]}
    config |= {"motion": motion, "pairs": [[0, 1]] * motion, "points": [0, 2] * motion}
    run = migrate({"kind": "detector", "format_version": 1, "classes": [], "model": {}, "scaler": config})
    np.testing.assert_allclose(scaler_from_config(run["scaler"])(values), (inputs - 1) / 2, atol=1e-6)
