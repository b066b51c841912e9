"Learning from pixels: regions, the choice of encoder, the cache, and the run."

import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import FIXTURES, KILL, QUICK, SMALL_DETECTOR, encode, sets, stop, torchrun

from tcm.core.errors import LIMITS, InputError
from tcm.core.run import Run, digest, load_tensors
from tcm.frontends.clip_defaults import MODEL
from tcm.frontends.extractor import Extractor
from tcm.generated import render_videos
from tcm.inference.detector import Detector
from tcm.inference.recognizer import Recognizer
from tcm.io.feature_files import Source
from tcm.io.region import Region
from tcm.io.video import frames_at, read_header, write_video
from tcm.train.detector import detector_learner, train_detector
from tcm.train.recognizer import recognizer_learner, train_recognizer

LEARN = ["--encoder", "learn", *sets(encoder_widths=(8, 16), frame_size=32), *QUICK]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    "The generated scene, at 96,48 in a still picture of 192 by 128. Copy before changing."
    folder = tmp_path_factory.mktemp("scene")
    render_videos(folder, {"train": 3, "val": 1, "test": 1}, seconds=25)
    for video in list((folder / "videos").iterdir()):
        frames = frames_at(video, np.arange(0.05, 25, 0.1), 48)
        write_video(video, np.pad(frames, ((0, 0), (48, 32), (96, 48), (0, 0)), constant_values=90), 10)
    return folder


@pytest.fixture
def train(tcm, scene, tmp_path):
    def run(*arguments, fails=False):
        return tcm("train", scene / "videos", scene / "labels.csv", "--out", tmp_path / "run", *arguments, fails=fails)

    return run


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_crop_is_in_pixels_of_the_upright_picture(tmp_path, rotation):
    picture = np.zeros((60, 100, 3), np.uint8)
    picture[10:20, 60:80], picture[20:30, 60:80] = (250, 0, 0), (0, 0, 250)
    video = encode(tmp_path / "a.mov", [picture], rotation=rotation, pixels="yuv444p")
    for size in [(4, 4), (20, 20), (80, 80)]:
        (shown,) = frames_at(video, [0], size, Region(60, 10, 20, 20, 100, 60))
        assert shown[: size[0] // 3, :, 0].min() > 150 and shown[-(size[0] // 3) :, :, 2].min() > 150


def test_an_odd_crop_keeps_the_colours_of_ten_bit_video(tmp_path):
    video = encode(tmp_path / "a.mkv", [np.full((32, 32, 3), (120, 90, 50), np.uint8)], "ffv1", pixels="yuv420p10le")
    np.testing.assert_allclose(frames_at(video, [0], 8, Region(3, 5, 16, 16, 32, 32))[0, 4, 4], (120, 90, 50), atol=6)


def test_a_slow_beginning_does_not_set_the_frame_rate(tmp_path):
    video = encode(tmp_path / "a.mkv", np.zeros((61, 16, 16, 3), np.uint8), times=[0, *(10 + np.arange(60) / 25)])
    assert read_header(video).frame_rate == pytest.approx(25)


def test_labels_on_the_wrong_clock_are_refused_before_decoding(tcm, scene, tmp_path):
    labels = pd.read_csv(scene / "labels.csv")
    labels.assign(start=10 * labels["start"], end=10 * labels["end"]).to_csv(sheet := tmp_path / "labels.csv")
    assert "Decoding" not in tcm("train", scene / "videos", sheet, "--out", tmp_path / "run", *LEARN, fails=True).err
    assert not (tmp_path / "run").exists()


def test_the_region_is_found_printed_stored_and_shown(tcm, train, scene, tmp_path):
    said = train(*LEARN)
    region = Detector.load(tmp_path / "run").frontend.view.region
    # The gauge, the lamp and the belt lie between 6 and 42 across, and 7 and 41 down.
    assert 88 <= region.x <= 104 and 136 <= region.x + region.width <= 152
    assert 44 <= region.y <= 57 and 87 <= region.y + region.height <= 104
    assert f"Region: {region}" in said.err and "steps a second" in said.err
    assert not (tmp_path / "run" / Run.CACHE).exists()
    tcm("report", tmp_path / "run", scene / "videos", "--out", tmp_path / "report.html")
    assert f"marked here: {region}" in (tmp_path / "report.html").read_text("utf-8")


def test_a_cropped_run_on_other_sizes_and_on_features(tcm, train, scene, tmp_path):
    train(*LEARN, "--crop", "96,48,48,48")
    detector, video = Detector.load(tmp_path / "run"), scene / "videos/test00.mp4"
    frames = frames_at(video, np.arange(0.05, 25, 0.1), 128)
    frames[:, :40] = 255  # outside the crop
    doubled = encode(tmp_path / "doubled.mkv", frames.repeat(2, 1).repeat(2, 2), "ffv1", np.arange(250) / 10)
    own, other = (detector.features(Source(path)).values for path in (video, doubled))
    assert np.corrcoef(own.ravel(), other[: len(own)].ravel())[0, 1] > 0.99
    encode(tmp_path / "square.mp4", frames[:9, :, :128])
    for given, message in {tmp_path / "square.mp4": "another shape", FIXTURES / "features-v1": "from pixels"}.items():
        assert message in tcm("detect", tmp_path / "run", given, "--out", tmp_path / "a.csv", fails=True).err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--crop", "100,100,100,100"], "leaves the picture"),
        (["--crop", "1,2,3"], "X,Y,W,H"),
        (["--crop", "-5,2,30,30"], "X,Y,W,H"),
        (["--encoder", "deep"], "encoder cannot be 'deep'"),
        (["--encoder", "learn", "--backbone", "resnet18"], "cannot be used with --backbone"),
        (["--encoder", "learn", "--preset", "paper"], "cannot be used with --preset"),
        (["--backbone", FIXTURES / "recognizer-v1", "--encoder", "frozen", "--set", "gamma=0.5"], "learned encoder"),
        (["--encoder", "learn", "--set", "gamma=0.9"], "cannot hold"),
        (["--encoder", "learn", "--set", "encoder_widths=()"], "encoder_widths cannot be"),
        (["--encoder", "learn", "--set", "step=1e-9"], "limit"),
        (["--encoder", "learn", "--rate", "0"], "--rate must be"),
    ],
    ids=str,
)
def test_mistakes_are_named(train, arguments, message):
    assert message in train(*arguments, fails=True).err


def test_video_options_are_refused_for_features(tcm, generated, tmp_path):
    for option in (["--crop", "1,1,9,9"], ["--encoder", "learn"]):
        arguments = [generated / "features", generated / "labels.csv", "--out", tmp_path / "run", "--rate", 5]
        assert "are for videos" in tcm("train", *arguments, *option, fails=True).err


def test_extract_crops_and_a_run_keeps_the_crop(tcm, scene, tmp_path):
    recognizer = ["--backbone", FIXTURES / "recognizer-v1"]
    tcm("extract", scene / "videos", "--out", tmp_path / "features", *recognizer, "--crop", "96,48,48,48")
    tcm("train", tmp_path / "features", scene / "labels.csv", "--out", tmp_path / "run", *QUICK)
    video, stored = scene / "videos/test00.mp4", np.load(tmp_path / "features/test00.npy")
    assert np.array_equal(Detector.load(tmp_path / "run").frontend.extractor(video).values, stored)
    cut = frames_at(video, np.arange(0.05, 25, 0.1), 128)[:, 48:96, 96:144]
    by_hand = Extractor.create(recognizer[1])(encode(tmp_path / "cut.mkv", cut, "ffv1", np.arange(250) / 10)).values
    whole = Extractor.create(recognizer[1])(video).values
    assert abs(by_hand[: len(stored)] - stored).mean() < abs(whole - stored).mean() / 5


def test_the_cache_keeps_to_its_limit(scene, monkeypatch):
    def read(**given):
        return detector_learner(
            scene / "videos", scene / "labels.csv", 10, encoder="learn", crop="full", **given
        ).dataset.inputs

    assert read().reader.size == (52, 76)
    monkeypatch.setitem(LIMITS, "bytes of frames", 10**7)
    cache = read()
    assert 5e6 < sum(file.stat().st_size for file in cache.folder.iterdir()) < 10**7
    with pytest.raises(InputError, match="would overfill the cache"):
        read(frame_size=64)
    monkeypatch.setitem(LIMITS, "bytes of frames", 10**6)
    with pytest.raises(InputError, match="limit is 1,000,000"):
        read()


def test_a_window_is_mirrored_only_if_asked_and_its_classes_follow(tmp_path):
    picture = np.zeros((32, 32, 3), np.uint8)
    picture[:, :16] = 200
    write_video(tmp_path / "a.mp4", [picture] * 100)
    rows = pd.DataFrame(
        {"video": "a", "label": ["go left", "go right"], "start": [0.5, 2], "end": [1.8, 3], "split": "train"}
    )
    for flip, expected in {False: {(True, 0)}, True: {(True, 0), (False, 1)}}.items():
        learn = detector_learner(tmp_path, rows, 8, crop="full", flip=flip, window=32, batch_size=16, stretch=0)
        pictures, _, segments, _ = learn.dls.train.dataset[0]
        assert set(zip((pictures[:, 0, 0, 16, 4] > 100).tolist(), segments[:, 0, 2].tolist())) == expected


def test_the_learner_trains_the_encoder_and_the_run_detects_as_it_did(scene, tmp_path):
    settings = {"encoder_widths": (8, 16), "frame_size": 32, "updates_per_epoch": 20} | SMALL_DETECTOR
    learn = detector_learner(scene / "videos", scene / "labels.csv", **settings)
    before = digest(dict(learn.model.encoder.named_parameters()))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 1e-2)
    assert digest(dict(learn.model.encoder.named_parameters())) != before and learn.history[-1]["val_map"] > 0
    learn.save_run(tmp_path / "run")
    from_video = Detector.load(tmp_path / "run").features(Source(scene / "videos/val00.mp4")).values
    np.testing.assert_allclose(
        from_video, learn.detector.frontend.encode(learn.dataset.inputs["val00"]).values, atol=0.05
    )


@pytest.mark.slow
def test_a_moved_run_detects_and_exports(tcm, train, scene, tmp_path, monkeypatch):
    monkeypatch.setenv("TCM_FLOAT32", "1")
    train(*LEARN, "--set", "window=32", "--crop", "96,48,48,48")
    run = (tmp_path / "run").rename(tmp_path / "moved")
    assert json.loads(tcm("evaluate", run, scene / "videos", "--json").out)["videos"] == 1
    tcm("export", run, "--out", tmp_path / "model.onnx")
    session, detector = onnxruntime.InferenceSession(tmp_path / "model.onnx"), Detector.load(run)
    reader = detector.frontend.reader
    pictures = next(reader.read(reader.sampler(scene / "videos/test00.mp4")))
    inputs = {"pictures": torch.from_numpy(pictures[None, :32]).movedim(-1, 2), "mask": torch.arange(32)[None] < 21}
    results = session.run(None, {name: tensor.contiguous().numpy() for name, tensor in inputs.items()})
    for theirs, ours in zip(results, detector.trained.cpu()(**inputs), strict=True):
        np.testing.assert_allclose(theirs, ours.detach(), atol=1e-3)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_without_decoding(tcm, scene, tmp_path, monkeypatch):
    arguments = ["train", scene / "videos", scene / "labels.csv", *LEARN, "--set", "epochs=3", "--out"]
    tcm(*arguments, tmp_path / "whole")
    stop(4 * 2 + 2 + 3 + 1, KILL, *arguments, tmp_path / "run")  # the cache, the run, and one epoch
    assert len(pd.read_csv(tmp_path / "run/history.csv")) == 1
    monkeypatch.setattr("tcm.frontends.steps.StepReader.read", None)
    tcm(*arguments, tmp_path / "run", "--resume")
    weights = [digest(load_tensors(tmp_path / name / "model.safetensors")[0]) for name in ("whole", "run")]
    assert weights[0] == weights[1] and not (tmp_path / "run" / Run.CACHE).exists()


def test_a_broken_video_is_named(tcm, scene, tmp_path):
    videos = shutil.copytree(scene / "videos", tmp_path / "videos")
    (videos / "train01.mp4").write_text("junk")
    assert (
        "train01.mp4" in tcm("train", videos, scene / "labels.csv", "--out", tmp_path / "run", *LEARN, fails=True).err
    )


def test_segments_as_clips(tcm, scene, tmp_path):
    labels, given = pd.read_csv(scene / "labels.csv"), [scene / "videos", "--segments", scene / "labels.csv"]
    options = ["--backbone", "small", "--crop", "96,48,48,48", "--epochs", 2, "--score"]
    scores = json.loads(tcm("train-clips", *given, "--out", tmp_path / "run", *options).out)
    assert scores["clips"] == (labels["split"] == "test").sum()
    assert Recognizer.load(tmp_path / "run").view.region == Region(96, 48, 48, 48, 192, 128)
    said = tcm("classify", tmp_path / "run", *given, "--out", tmp_path / "named.csv", "--json")
    assert json.loads(said.out)["clips"] == (labels["split"] != "train").sum()
    assert pd.read_csv(tmp_path / "named.csv")["video"].nunique() == len(labels)

    # As an extractor it keeps its crop, and knows the videos that it has seen.
    assert Extractor.create(tmp_path / "run").region == Region(96, 48, 48, 48, 192, 128)
    assert Extractor.of(tmp_path / "run", None, None, full=True).region is None
    swapped = labels.assign(split=labels["split"].replace({"train": "test", "test": "train"}))
    with pytest.raises(InputError, match="the extractor was trained on it"):
        train_detector(scene / "videos", swapped, tmp_path / "leaky", backbone=tmp_path / "run")


def test_segments_with_no_split_are_held_out_by_video(tcm, scene, tmp_path):
    pd.read_csv(scene / "labels.csv").drop(columns="split").to_csv(sheet := tmp_path / "labels.csv", index=False)
    tcm(
        "train-clips",
        scene / "videos",
        "--segments",
        sheet,
        "--out",
        tmp_path / "run",
        "--backbone",
        "small",
        "--epochs",
        1,
    )
    splits = Run(tmp_path / "run").videos()["split"]
    assert set(splits) == {"train", "test"} and (splits.groupby(lambda name: name.split()[0]).nunique() == 1).all()


def test_a_class_that_only_held_out_videos_have_counts_as_wrong(tcm, scene, tmp_path):
    labels = pd.read_csv(scene / "labels.csv")
    labels.assign(label=labels["label"].where(labels["split"] == "train", "new")).to_csv(sheet := tmp_path / "a.csv")
    options = ["--segments", sheet, "--backbone", "small", "--epochs", 1, "--score"]
    said = tcm("train-clips", scene / "videos", "--out", tmp_path / "run", *options)
    assert "No training video has new" in said.err and json.loads(said.out)["top1"] == 0


def test_dark_clips_reach_the_network_as_bright_ones_do(tmp_path):
    frames = np.random.default_rng(0).normal(115, 57, (8, 4, 4, 4, 3)).clip(0, 255).repeat(8, 2).repeat(8, 3)
    batches = []
    for gain in (1, 1 / 6):
        clips = pd.DataFrame({"video": list((frames * gain).round().astype(np.uint8)), "label": list("ab") * 4})
        batches.append(recognizer_learner(clips.assign(split="train"), backbone="tiny").dls.train.dataset[0][0])
    assert (batches[0] - batches[1]).std() < 0.2 * batches[0].std() and abs(batches[1].mean()) < 0.2


@pytest.mark.slow
def test_the_probes_choose_from_the_data(tcm, train, clips, tmp_path):
    said = train(*QUICK).err  # a frame shows the lamp, and no other action
    frozen, learned = map(float, re.search(r"([\d.]+) mAP for frozen, ([\d.]+) mAP for learned", said).groups())
    assert frozen == learned or ("Encoder: learned" in said) == (learned > frozen)
    assert not (tmp_path / "run" / Run.CACHE).exists()
    said = tcm("train-clips", clips, "--out", tmp_path / "clip-run")
    assert "Backbone: small" in said.err


@pytest.mark.slow
@pytest.mark.parametrize("clear", [True, False])
def test_a_probe_that_nothing_beats_is_kept(tmp_path, monkeypatch, clear):
    monkeypatch.setattr("tcm.train.recognizer.CLEAR", 0 if clear else 2)
    monkeypatch.setattr("tcm.train.recognizer.TRIAL_UPDATES", 2)
    monkeypatch.setitem(MODEL, "backbone", "resnet18.a1_in1k")
    noise = np.random.default_rng(0).integers(60, size=(12, 2, 32, 32, 3))
    frames = (noise + np.array([(190, 0, 0), (0, 0, 190)] * 6)[:, None, None, None]).astype(np.uint8)
    clips = pd.DataFrame({"video": list(frames), "label": ["red", "blue"] * 6, "split": "train"})
    for _ in range(2):
        recognizer = train_recognizer(clips, tmp_path / "run", resume=True, n_frames=2)
    assert pd.read_csv(tmp_path / "run/history.csv").empty and recognizer.score(frames[0]).idxmax() == "red"


@pytest.mark.slow
def test_the_frozen_extractor_sees_motion_at_the_full_frame_rate(scene):
    features = detector_learner(scene / "videos", scene / "labels.csv", 10, encoder="frozen").dataset.inputs["train00"]
    assert features.clock.rate == 10 and (features.values[:, -100] > 0).mean() > 0.9


@pytest.mark.slow
def test_two_processes(scene, tmp_path):
    command = ["--nproc-per-node=2", "--no-python", "tcm", "train", scene / "videos", scene / "labels.csv"]
    torchrun(*command, "--out", tmp_path / "run", *LEARN)
    assert len(Detector.load(tmp_path / "run").detect(scene / "videos/test00.mp4", threshold=0))
    assert not (tmp_path / "run" / Run.CACHE).exists()
