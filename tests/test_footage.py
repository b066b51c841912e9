"Missing and still footage, in generated videos whose faults are known."

import numpy as np
import pytest
from helpers import encode
from PIL import Image, ImageDraw
from torch import nn

from tcm.encoder import Encoder
from tcm.frontends.extract import extract
from tcm.frontends.extractor import Extractor
from tcm.frontends.frame_cache import FrameCache
from tcm.frontends.learned import Learned
from tcm.frontends.steps import StepReader
from tcm.io.feature_files import FeatureSet, Source
from tcm.io.footage import Lookout
from tcm.io.inputs import Reading
from tcm.io.region import Region

TIMES = np.arange(0, 30, 0.2)


def arena(second, floor=120, animal=40):
    "An animal of 4 pixels, which runs along the top wall of a plain arena."
    picture = np.full((96, 128, 3), floor, np.uint8)
    left = round(10 * second) % 120
    picture[4:8, left : left + 4] = animal
    return picture


def noisy(picture, second):
    noise = np.random.default_rng(round(10 * second)).normal(0, 2, (96, 128, 1))
    return (picture + noise).clip(0, 255).astype(np.uint8)


def clock(second):
    image = Image.new("RGB", (128, 96))
    ImageDraw.Draw(image).text((4, 3), f"01-02 12:00:{second:02.0f}", fill="white")
    return np.asarray(image)


def film(path, shown, times=TIMES):
    return encode(path, map(shown, times), times=times, options={"preset": "veryfast"})


def findings(path, region=None):
    lookout = Lookout(path, 1, 16, region)
    list(lookout)
    return lookout.findings()


BLANKS = {"black": lambda second: arena(0, 0, 0), "clock": clock}
BLANKS["noisy blue"] = lambda second: noisy(np.array([20, 20, 200]), second)


@pytest.mark.parametrize("kind", BLANKS)
def test_only_a_long_blank_is_missing(tmp_path, kind):
    def shown(second):
        return BLANKS[kind](second) if 1.9 < second < 11.9 or 14.9 < second < 25.3 else arena(second)

    assert findings(film(tmp_path / "a.mp4", shown)) == {"missing": [[15, 25.4]], "still": []}


def test_a_short_video_that_is_blank_throughout(tmp_path):
    assert findings(encode(tmp_path / "a.mp4", [arena(0, 0, 0)] * 50))["missing"] == [[0, 2]]


SCENES = {"small animal": arena, "on black": lambda second: arena(second, 0, 200)}
SCENES["dark"] = lambda second: arena(second, 3, 14)
SCENES["live but at rest"] = lambda second: noisy(arena(0), second)
SCENES["flashing"] = lambda second: np.full((96, 128, 3), 200 * (second % 4 < 2), np.uint8)


@pytest.mark.parametrize("kind", SCENES)
def test_these_have_something_to_see(tmp_path, kind):
    empty_corner = Region(64, 48, 32, 32, 128, 96)
    assert findings(film(tmp_path / "a.mp4", SCENES[kind], TIMES[:75]), empty_corner) == {"missing": [], "still": []}


def test_gaps_in_the_timestamps(tmp_path):
    times = np.concatenate([TIMES[:10], 10 + TIMES[:10], 32 + TIMES[:10]])
    assert findings(film(tmp_path / "gap.mkv", arena, times)) == {"missing": [[12, 32]], "still": []}
    assert findings(film(tmp_path / "lapse.mkv", arena, np.arange(0, 200, 15))) == {"missing": [], "still": []}


def test_every_kind_of_features_has_them(tmp_path):
    def shown(second):
        return arena(0, 0, 0) if second < 11.9 else arena(min(second, 15))

    video = film(tmp_path / "a.mp4", shown)
    frozen = Extractor.create(nn.AdaptiveAvgPool2d(1), size=16)
    reader = StepReader(2, 1, (32, 32))
    extract(video, tmp_path / "features", frozen)
    cache = FrameCache(tmp_path / "cache", reader, {"a": video}, {"a": "checksum"})
    learned = Learned(encoder=Encoder(32).eval(), reader=reader).open(Source(video), Reading())
    for features in (frozen(video), FeatureSet.open(tmp_path / "features")["a"], cache["a"], learned):
        assert features.missing == [[0, 12]]
        np.testing.assert_allclose(features.still, [[15, 30]], atol=2)
