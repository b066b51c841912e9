"What the detector is trained and decoded with: presets, settings, windows, and actions of extreme length."

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FIXTURES, QUICK, SMALL_DETECTOR, sets
from hypothesis import example, given
from hypothesis import strategies as st

from tcm.core.errors import InputError
from tcm.core.run import Run
from tcm.features import Clock, Features, Framing, Scaler
from tcm.inference.detector import Detector
from tcm.inference.stitching import score_stretch
from tcm.io.presets import DETECTION_PRESETS
from tcm.io.result_files import read_detections
from tcm.mcmnet import MCMNet, Output
from tcm.metrics.segments import segment_ap
from tcm.norm_location import anchor_grid
from tcm.train.detector import detector_learner, train_detector

RATE = 2


@pytest.fixture
def train(tcm, generated, tmp_path):
    def run(*more, **options):
        inputs = (generated / "features", generated / "labels.csv")
        return tcm("train", *inputs, "--out", tmp_path / "run", "--rate", 5, *QUICK, *more, **options)

    return run


@pytest.mark.parametrize("preset", DETECTION_PRESETS)
def test_presets_train_without_our_additions(generated, tmp_path, preset):
    labels = pd.read_csv(generated / "labels.csv").query("split == 'train'")
    labels[["start", "end"]] *= DETECTION_PRESETS[preset].frame_rate or 1
    labels.to_csv(tmp_path / "labels.csv", index=False)
    narrow = {"width": 8, "fused_width": 8, "depth": 1, "ie_pairs": 1, "head_widths": (8, 8), "bins": 2}
    brief = {"window": 16, "longest_anchor": 8, "epochs": 1, "updates_per_epoch": 1, "batch_size": 2}
    run = train_detector(generated / "features", tmp_path / "labels.csv", tmp_path / "run", 5, preset, **narrow | brief)
    config = Run(tmp_path / "run").open("detector")
    schedule, decoding = config["schedule"], config["decoding"]
    assert not any(config["augmentation"].values()) and type(run.framing.scaler) is Scaler
    assert (schedule["max_norm"], schedule["weight_decay"]) == (None, 0) and len(schedule["drops"]) == 1
    assert not any(decoding[name] for name in ("use_anchor_classes", "use_shifts", "blend"))
    assert config["recipe"]["weigh_brief"] is False and config["model"]["anchor_density"] is None


NONSENSE = (
    "window=1 window=1000000 width=0 width=1000000 fused_width=2 heads=0 depth=-1 depth=1000000 ie_pairs=99 "
    "high_factor=1e9 low_factor=nan longest_anchor=0 anchor_density=0 context=-1 bins=0 head_widths=(0,0) "
    "step=1e-12 step=1e300 stride=1e-12 stride=inf dropout=1 sigma=0 exponent=-1 blend=2 "
    "class_weights=(1,) touching=(-1,) batch_size=1000000000 learning_rate=inf max_norm=nan drops=-1 "
    "updates_per_epoch=1000000000000 expansion=0"
)


@pytest.mark.parametrize("setting", NONSENSE.split())
def test_a_nonsense_setting_is_named(train, tmp_path, setting):
    assert f"setting {setting.partition('=')[0]} " in train("--set", setting, fails=True).err
    assert not (tmp_path / "run/config.json").exists()


def test_settings_that_cannot_go_together(train, tmp_path):
    assert "both off" in train(*sets(use_anchor_classes=False, use_step_classes=False), fails=True).err
    assert "anchors in a window" in train(*sets(window=2048, longest_anchor=None, anchor_density=None), fails=True).err
    assert not (tmp_path / "run/config.json").exists()


def test_a_huge_seed(tcm, train, clips, tmp_path):
    assert "seed cannot be" in train("--seed", 2**64, fails=True).err
    assert "seed cannot be" in tcm("train-clips", clips, "--out", tmp_path / "run", "--seed", 2**64, fails=True).err


def test_the_ends_of_the_ranges_work(train):
    least = sets(window=4, fused_width=4, depth=0, ie_pairs=0, bins=1, context=0, anchor_density=1, max_norm=None)
    train("--seed", 2**64 - 1, *least)


def test_a_stored_run_with_no_class_output_is_class_free(tcm, tmp_path):
    run, features = shutil.copytree(FIXTURES / "detector-v1", tmp_path / "run"), FIXTURES / "features-v1"
    tcm("detect", run, features, "--out", tmp_path / "proposals.csv", "--all", "--proposals")
    config = json.loads((run / "config.json").read_text())
    config["decoding"] |= {"use_anchor_classes": False, "use_step_classes": False}
    (run / "config.json").write_text(json.dumps(config))
    tcm("detect", run, features, "--out", tmp_path / "found.csv", "--all")
    found = read_detections(tmp_path / "found.csv")
    assert set(found["label"]) == {"action"} and found.equals(read_detections(tmp_path / "proposals.csv"))
    with pytest.raises(InputError, match="no per-frame scores"):
        Detector.load(run).frame_scores(features)


class Echo(MCMNet):
    "Gives each anchor the first and last values that it covers, as its shifts."

    def forward(self, features, mask):
        anchors = anchor_grid(mask.shape[1], self.longest_anchor, self.anchor_density)
        ends = features[:, 0, anchors - torch.tensor([0, 1])]
        level, steps = torch.zeros(ends.shape[:2]), torch.zeros(mask.shape)
        inside = mask[:, anchors[:, 1] - 1]
        return Output(anchors, inside, level, level, ends, level[..., None], steps, steps, steps[:, None])


@given(st.integers(4, 140), st.none() | st.integers(1, 150), st.none() | st.integers(1, 20), st.integers(1, 300))
@example(128, 96, 4, 300)
@example(32, None, None, 70)
@example(100, 100, 8, 250)
@example(64, 48, 1, 200)
def test_every_anchor_gets_its_own_score(window, longest, density, n_steps):
    model = Echo(1, 1, width=4, fused_width=4, longest_anchor=longest, anchor_density=density)
    ramp = Features(np.arange(1.0, n_steps + 1)[:, None] / 10, Clock(1))
    scores = score_stretch(model, Framing(Scaler.identity(1), window, step=1), ramp, 0, n_steps)
    assert np.array_equal(scores.anchors, anchor_grid(n_steps, min(longest or window, window), density))
    np.testing.assert_allclose(scores.shifts, (scores.anchors + [1, 0]) / 10, rtol=1e-4)
    np.testing.assert_allclose([scores.start, scores.end, scores.step_classes[:, 0]], 0.5, rtol=1e-4)


def train_on(folder, script, **settings):
    """Train on generated videos of 600 s. `script` gives one video's rows of label, first step and end step.

    Each action adds its class's pattern to noise, and a `sleep` also begins with a pattern of its own.
    """
    random, rows = np.random.default_rng(0), []
    patterns = dict(zip(["tap", "walk", "eat", "sleep", "onset"], random.normal(size=(5, 16))))
    patterns["tap"] *= 2
    for video in range(16):
        values = random.normal(size=(600 * RATE, 16))
        for label, first, last in script(random):
            values[first:last] += patterns[label]
            values[first : first + 4] += 2 * patterns["onset"] * (label == "sleep")
            rows.append((f"v{video}", label, first / RATE, last / RATE, "train" if video < 12 else "test"))
        np.save(folder / f"v{video}.npy", values)
    labels = pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"])
    labels.to_csv(folder / "labels.csv", index=False)
    detector = train_detector(folder, folder / "labels.csv", folder / "run", RATE, **SMALL_DETECTOR | settings)
    truth = labels[labels["split"] == "test"]
    return truth, detector.detect([folder / f"{video}.npy" for video in truth["video"].unique()], threshold=0)


def scattered(random, label, count, shortest, longest):
    "One action in each of `count` equal parts of a video."
    part = 600 * RATE // count
    for number, length in enumerate(random.integers(shortest, longest + 1, count)):
        first = number * part + random.integers(4, part - length - 4)
        yield label, first, first + length


def assert_whole(truth, found):
    truth, found = truth.query("label == 'sleep'"), found.query("label == 'sleep' and score > 0.5")
    np.testing.assert_allclose(found[["start", "end"]], truth[["start", "end"]], atol=6)


@pytest.mark.slow
def test_a_long_action_is_whole_among_brief_ones(tmp_path):
    def script(random):
        yield from scattered(random, "sleep", 1, 407 * RATE, 407 * RATE)
        yield from scattered(random, "walk", 12, 4, 20)
        yield from scattered(random, "eat", 9, 4, 20)

    assert_whole(*train_on(tmp_path, script, epochs=6, balance=0.5))


@pytest.mark.slow
def test_long_actions_that_touch_stay_two(tmp_path):
    def script(random):
        first, seam, last = random.integers([50, 500, 1000], [200, 700, 1150])
        yield from [("sleep", first, seam), ("sleep", seam, last)]
        yield from (row for row in scattered(random, "walk", 12, 4, 20) if not row[1] - 12 < seam < row[2] + 12)

    assert_whole(*train_on(tmp_path, script, balance=0.5, window=128))


@pytest.mark.slow
def test_a_class_one_step_long_beside_long_ones(tmp_path):
    def script(random):
        yield from scattered(random, "tap", 3, 1, 1)
        yield from scattered(random, "walk", 5, 20, 80)
        yield from scattered(random, "eat", 4, 30, 80)
        yield from scattered(random, "sleep", 3, 50, 90)

    assert segment_ap(*train_on(tmp_path, script)).mean(axis=1).min() > 80


def test_a_batch_follows_from_its_seed_alone(generated):
    batches = detector_learner(generated / "features", generated / "labels.csv", rate=5).dls.train.dataset
    state, first = torch.get_rng_state(), batches[0]
    assert all(map(torch.equal, first, batches[0])) and not torch.equal(first[0], batches[1][0])
    assert torch.equal(state, torch.get_rng_state())


class Elsewhere(torch.Tensor):
    "Stands in for a tensor on another device, which NumPy cannot read until it has been moved."

    def numpy(self, force=False):
        return self.cpu().numpy() if force else self.__array__()

    def __array__(self, *arguments, **options):
        raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


TENSORS = {
    "bfloat16": lambda tensor: tensor.bfloat16(),
    "requires_grad": lambda tensor: tensor.requires_grad_() * 1,
    "another device": lambda tensor: tensor.cuda() if torch.cuda.is_available() else tensor.as_subclass(Elsewhere),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_detecting_in_a_tensor(run, generated, kind):
    values = torch.from_numpy(np.load(generated / "features/test00.npy")).bfloat16().float()
    detector = Detector.load(run)
    expected = detector.detect(values.numpy())
    assert len(expected) and detector.detect(TENSORS[kind](values)).equals(expected)


def test_too_many_model_steps_are_refused_and_the_batch_goes_on(tcm, run, generated, tmp_path):
    video, found = generated / "features/test00.npy", tmp_path / "found.csv"
    assert "model steps" in tcm("detect", run, video, "--out", found, "--rate", 1e-6, fails=True).err
    with pytest.raises(InputError, match="model steps"):
        Detector.load(run).detect(np.load(video), rate=1e-6)

    np.save(tmp_path / "endless.npy", np.zeros((100_000, 24), np.float16))
    np.save(tmp_path / "short.npy", np.load(video)[:5])
    said = tcm("detect", run, tmp_path, "--out", found, "--rate", 0.02, "--all", fails=True)
    assert "endless.npy lasts 5e+06 s" in said.err and set(read_detections(found)["video"]) == {"short"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
def test_resuming_lets_go_of_the_checkpoint(tmp_path):
    model = torch.nn.Linear(3, 2)
    first, second = (torch.optim.AdamW(model.parameters(), fused=True) for _ in range(2))
    model(torch.ones(3)).sum().backward()
    first.step()
    Run(tmp_path).checkpoint(model, first, [])
    Run(tmp_path).restore(model, second)
    assert str(tmp_path / "resume.safetensors") not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])
