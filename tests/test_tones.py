"Deep grey and HDR, in generated videos whose values are known."

from dataclasses import replace

import av
import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, SMALL_DETECTOR
from PIL import Image
from torch import nn

from tcm.frontends.extract import extract
from tcm.frontends.extractor import Extractor
from tcm.inference.detector import Detector
from tcm.inference.recognizer import Recognizer
from tcm.io.feature_files import FeatureSet, Source
from tcm.io.region import Region
from tcm.io.tones import PLAIN, Tones
from tcm.io.video import choose_tones, frames_at
from tcm.train.detector import detector_learner, train_detector
from tcm.train.recognizer import train_recognizer
from tcm.viz.clips import clip_activation

BRIEF = SMALL_DETECTOR | {"epochs": 1, "updates_per_epoch": 2}
# A floor at 7400 and an animal at 7600, with a tenth of that range to spare.
LEVELS, FLOOR, ANIMAL = (7379, 7621), 22, 233


def write(path, frames, pixels, **tags):
    path.parent.mkdir(exist_ok=True, parents=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", 5, width=32, height=32, pix_fmt=pixels)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for values in frames:
            frame = av.VideoFrame.from_ndarray(values, pixels)
            for name, value in tags.items():
                setattr(frame, name, value)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def thermal(count=40, floor=7400, animal=7600):
    frames = np.full((count, 32, 32), floor, np.uint16)
    for number, frame in enumerate(frames):
        frame[8:16, number % 24 : number % 24 + 8] = animal
    return frames


def extremes(pictures):
    return int(pictures.min()), int(pictures.max())


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_grey_fills_the_bytes(tmp_path, bits):
    frames = thermal(floor=400, animal=600)
    frames[:, 30, 30] = 2**bits - 1  # a hot pixel
    video = write(tmp_path / "a.mkv", frames, f"gray{bits}le")
    (picture,) = frames_at(video, [0], 16, Region(0, 0, 16, 16, 32, 32), choose_tones([video]))
    assert extremes(picture) == pytest.approx((FLOOR, ANIMAL), abs=1)


def test_deep_pictures(tmp_path):
    for number, frame in enumerate(thermal(3)):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    assert extremes(frames_at(tmp_path, [0], 32, tones=choose_tones([tmp_path]))) == (FLOOR, ANIMAL)


def test_ordinary_video_is_left_alone():
    video = FIXTURES / "scene.mp4"
    assert choose_tones([video]) == PLAIN
    assert np.array_equal(frames_at(video, [1], 32, tones=Tones(LEVELS)), frames_at(video, [1], 32))


@pytest.fixture
def labels(tmp_path):
    for name, animal in {"a": 7600, "b": 7600, "hot": 9000}.items():
        write(tmp_path / f"videos/{name}.mkv", thermal(40 + ord(name[0]) % 4, animal=animal), "gray16le")
    return pd.DataFrame({"video": ["a", "b", "hot"], "label": "run", "start": 2, "end": 6}).assign(
        split=["train", "train", "val"]
    )


def test_a_learned_detector_keeps_the_range_of_its_training_videos(tmp_path, labels):
    learn = detector_learner(tmp_path / "videos", labels, encoder="learn", crop="full", validation=0, **BRIEF)
    assert extremes(learn.dataset.inputs["a"].values[..., 0]) == (FLOOR, ANIMAL)
    learn.save_run(tmp_path / "run")
    reader = Detector.load(tmp_path / "run").frontend.reader
    assert extremes(next(reader.read(reader.sampler(tmp_path / "videos/hot.mkv")))[..., 0]) == (FLOOR, 255)


def brightest(features):
    "The byte that `nn.AdaptiveMaxPool2d` saw."
    return round(255 * (0.229 * float(features.values[0, 0]) + 0.485))


def test_a_frozen_detector_keeps_it_too(tmp_path, labels):
    module = nn.AdaptiveMaxPool2d(1)
    train_detector(tmp_path / "videos", labels, tmp_path / "run", backbone=Extractor.create(module, size=32), **BRIEF)
    assert brightest(FeatureSet.open(tmp_path / "run/features")["a"]) == ANIMAL
    assert brightest(Extractor.load(tmp_path / "run/extractor", module)(tmp_path / "videos/a.mkv")) == ANIMAL


def test_a_folder_of_features_keeps_its_range(tmp_path, labels):
    for name in ("a", "hot"):
        extract(tmp_path / f"videos/{name}.mkv", tmp_path / "out", Extractor.create(nn.AdaptiveMaxPool2d(1), size=32))
    features = FeatureSet.open(tmp_path / "out")
    assert [brightest(features[name]) for name in ("a", "hot")] == [ANIMAL, 255]


def test_a_recognizer_keeps_it_also_as_an_extractor(tmp_path):
    for number in range(4):
        write(tmp_path / f"clips/train/{number % 2}/{number}.mkv", thermal(4 + number), "gray16le")
    settings = {"backbone": "small", "size": 32, "epochs": 1, "crop": "full"}
    recognizer = train_recognizer(tmp_path / "clips", tmp_path / "run", **settings)
    frames, _, _ = clip_activation(recognizer, tmp_path / "clips/train/0/0.mkv")
    assert extremes(frames) == (FLOOR, ANIMAL)
    assert Extractor.create(tmp_path / "run").tones.levels == LEVELS


def hdr(path, transfer, white):
    "Black on the left, and on the right a grey at this fraction of the range."
    planes = np.full((2, 3, 32, 32), 128, np.uint8)
    planes[:, 0] = 16 + np.round(219 * white) * (np.arange(32) >= 16)
    return write(path, planes, "yuv444p", color_trc=transfer, color_primaries=9, colorspace=9, color_range=1)


# Where ITU-R BT.2408 puts white paper.
@pytest.mark.parametrize("transfer, white", [(18, 0.75), pytest.param(16, 0.58, marks=pytest.mark.slow)])
def test_hdr_white_is_white(tmp_path, transfer, white):
    video = hdr(tmp_path / "a.mkv", transfer, white)
    for region in (None, Region(8, 8, 16, 16, 32, 32)):
        for picture in frames_at(video, [0, 0.01], 16, region):  # one frame, converted twice
            assert extremes(picture) == pytest.approx((0, 255), abs=6)


def test_older_runs_see_what_they_were_trained_on_and_say_so(tmp_path, caplog):
    phone = hdr(tmp_path / "phone.mkv", 18, 0.75)
    deep = write(tmp_path / "deep.mkv", thermal(), "gray16le")
    for run in ("learned-v2", "frozen-v2"):
        detector = Detector.load(FIXTURES / run)
        assert extremes(frames_at(phone, [0], 32, tones=detector.frontend.view.tones)) == (0, 191)
        assert not detector.features(Source(phone)).missing + detector.features(Source(deep)).missing
    assert "phone.mkv is HDR" in caplog.text and "deep.mkv is deep grey" in caplog.text
    assert Recognizer.load(FIXTURES / "recognizer-v2").clip(phone).pictures(np.array([0]), 32).max() == 191


def test_an_extractor_for_ordinary_video_has_its_old_identity():
    stored = Extractor.load(FIXTURES / "frozen-v2/extractor")
    assert stored.identity == Detector.load(FIXTURES / "frozen-v2").frontend.identity
    assert Extractor(stored.network, replace(stored.settings, tones=PLAIN)).identity == stored.identity
