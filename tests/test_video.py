"Generated files whose frames carry their own number."

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import encode, number_of, numbered
from PIL import Image
from torch import nn

from tcm.core.errors import InputError
from tcm.frontends.extractor import Extractor
from tcm.inference.views import View
from tcm.io import video
from tcm.io.clips import Clip, find_clips, keep_frames
from tcm.io.video import Sampler, frames_at, measure, survey

CODECS = {"mp4": "libx264", "MOV": "libx264", "m4v": "libx264", "avi": "libx264", "AVI": "mpeg4", "mkv": "libx264"}
CODECS |= {"webm": "libvpx", "mpg": "mpeg2video", "wmv": "wmv2", "ts": "libx264", "MTS": "libx264"}


def numbers(pictures):
    return [number_of(picture) for picture in pictures]


def counting(count, **shape):
    return (numbered(number, **shape) for number in range(count))


@pytest.mark.parametrize("suffix", CODECS)
def test_containers(tmp_path, suffix, caplog):
    path = encode(tmp_path / f"clip.{suffix}", counting(60), CODECS[suffix])
    (tmp_path / f"._clip.{suffix}").touch()
    assert find_clips(tmp_path) == [path] and measure(path) == (60, pytest.approx(2.4, abs=0.002))
    assert numbers(Sampler(path, 25, 48)) == list(range(60)) and not caplog.messages


def test_a_title_that_is_not_utf8(tmp_path):
    path = encode(tmp_path / "camera.avi", counting(5), "mpeg4")
    assert b"Lavf" in (saved := path.read_bytes())  # the name of the program that wrote it
    path.write_bytes(saved.replace(b"Lavf", "Caf\xe9".encode("latin-1")))
    assert numbers(Sampler(path, 25, 48)) == list(range(5))


def display_matrix(a, b, c, d):
    return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)


ORIENTATIONS = {
    (1, 0, 0, 1): lambda stored: stored,
    (-1, 0, 0, 1): np.fliplr,
    (1, 0, 0, -1): np.flipud,
    (0, -1, 1, 0): np.rot90,
    (-1, 0, 0, -1): lambda stored: np.rot90(stored, 2),
    (0, 1, -1, 0): lambda stored: np.rot90(stored, 3),
    (0, 1, 1, 0): lambda stored: np.fliplr(np.rot90(stored, 3)),
    (0, -1, -1, 0): lambda stored: np.fliplr(np.rot90(stored)),
}


@pytest.mark.parametrize("matrix", ORIENTATIONS, ids=str)
def test_every_orientation(tmp_path, matrix):
    path, expected = encode(tmp_path / "phone.mp4", [numbered(5)]), ORIENTATIONS[matrix](numbered(5))
    before, _, after = path.read_bytes().rpartition(display_matrix(1, 0, 0, 1))  # the track's own
    path.write_bytes(before + display_matrix(*matrix) + after)
    for size in (48, expected.shape[:2]):
        assert np.array_equal(frames_at(path, [0], size)[0] > 127, expected > 127)


def test_a_turned_frame_with_side_data_that_has_no_name(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # show it turned clockwise
    Image.fromarray(np.rot90(numbered(5))).save(tmp_path / "camera.jpg", exif=exif)
    assert numbers(frames_at(tmp_path / "camera.jpg", [0], 48)) == [5]


def with_sound(path, pictures, picture_start, sound_start, seconds, codecs=("libx264", "aac"), **container):
    "`pictures` at 25 a second, beside `seconds` of silence."
    with av.open(str(path), "w", **container) as file:
        stream = file.add_stream(codecs[0], 25, width=96, height=48, options={"g": "24"})
        sound = file.add_stream(codecs[1], 48000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, round(48000 * seconds)), "f"), "fltp", "mono")
        silence.sample_rate, silence.time_base, silence.pts = 48000, Fraction(1, 48000), 48000 * sound_start
        packets = [*sound.encode(silence), *sound.encode()]
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts, frame.time_base = 25 * picture_start + number, Fraction(1, 25)
            packets += stream.encode(frame)
        file.mux(sorted(packets + stream.encode(), key=lambda packet: packet.dts * packet.time_base))
    return path


@pytest.mark.parametrize("name, sound_start", [("a.mp4", 0), ("a.mkv", 0), ("a.ts", 9)])
def test_times_count_from_the_start_of_the_file(tmp_path, name, sound_start):
    path = with_sound(tmp_path / name, counting(100), sound_start + 3, sound_start, seconds=7)
    assert measure(path) == (100, pytest.approx(7, abs=0.025))
    times, expected = [0, 2.5, 3.51, 6.51], [0, 0, 12, 87]
    assert numbers(frames_at(path, times, 48)) == expected
    assert [number_of(frames_at(path, [time], 48)[0]) for time in times] == expected  # by seeking
    assert numbers(Sampler(path, 1, 48)) == pytest.approx([0, 0, 0, 12, 37, 62, 87, 99][: 7 + (name == "a.ts")], abs=1)
    clip, frames = Clip(path), np.array([0, 30, 99])
    assert numbers(clip.pictures(frames, 48)) == [0, 30, 99]
    keep_frames([clip], 100, 48)
    (kept,) = clip.kept.values()
    assert numbers(kept) == list(range(100))


def test_a_picture_that_begins_long_after_the_sound_is_missing(tmp_path):
    path = with_sound(tmp_path / "a.mp4", counting(25), 12, 0, seconds=13)
    assert Extractor.create(nn.AdaptiveAvgPool2d(1), size=16)(path).missing == [[0, 12]]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_joined_recordings_of_two_sizes(tmp_path, codec):
    first = encode(tmp_path / "first.ts", counting(30), codec)
    second = encode(tmp_path / "second.ts", (numbered(n, 96, 144) for n in range(30, 60)), codec)
    (path := tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    pictures = np.stack(list(Sampler(path, 25, 48)))
    # MPEG-2's decoder drops the one frame that it holds when the size changes.
    assert pictures.shape[1:] == (48, 96, 3) and set(numbers(pictures)) | {29} == set(range(60))
    assert numbers(frames_at(path, [0.1, 99], 48)) == [2, 59]


def test_sixteen_bit_pictures(tmp_path):
    ramp = np.tile(np.arange(256), (16, 1))
    Image.fromarray((ramp * 257).astype(np.uint16)).save(tmp_path / "1.png")
    assert np.array_equal(frames_at(tmp_path, [0], 16)[0], np.dstack([ramp] * 3))


def one_colour(path, planes, **tags):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 25, width=32, height=32, pix_fmt="yuv444p", options={"qp": "0"})
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8(planes)[:, None, None], (1, 32, 32)), "yuv444p")
        file.mux([*stream.encode(frame), *stream.encode()])
    return path


# The colour (200, 120, 40), by each standard's own equations.
@pytest.mark.parametrize(
    "planes, tags",
    [
        ((129, 85, 166), {"colorspace": 1}),
        ((120, 128, 208), {"colorspace": 8, "color_range": 2}),
        ((119, 128, 197), {"colorspace": 8, "color_range": 1}),
        ((133, 83, 166), {"colorspace": 10}),
        ((129, 85, 166), {"colorspace": 1, "color_trc": 9, "color_primaries": 22}),
    ],
    ids=["BT.709", "YCgCo", "limited YCgCo", "BT.2020 constant luminance", "logarithmic"],
)
def test_colour_spaces(tmp_path, planes, tags):
    pictures = frames_at(one_colour(tmp_path / "a.mp4", planes, **tags), [0, 0.01], 16)
    np.testing.assert_allclose(pictures[:, 8, 8], [[200, 120, 40]] * 2, atol=3)


def test_a_frame_that_cannot_be_converted_names_its_file(tmp_path, monkeypatch):
    class Refusing:
        def reformat(self, *arguments, **options):
            raise OSError(95, "Operation not supported")

    monkeypatch.setattr(video, "VideoReformatter", Refusing)
    with pytest.raises(InputError, match="odd.mp4 cannot be read as a video: Operation not supported"):
        list(Sampler(encode(tmp_path / "odd.mp4", counting(2)), 25, 48))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_variable_rate_and_late_start(tmp_path, suffix):
    path = encode(tmp_path / f"clip.{suffix}", counting(6), times=7 + np.array([0, 0.1, 0.2, 1, 3, 3.1]))
    assert numbers(frames_at(path, [0, 0.15, 0.99, 1.0, 2.9, 3.05], 48)) == [0, 1, 2, 3, 3, 4]


def test_no_timestamps(tmp_path):
    path = encode(tmp_path / "raw.mp4", counting(30), format="h264")
    assert numbers(frames_at(path, [0, 0.5, 1.1], 48)) == [0, 12, 27]


@pytest.mark.parametrize(
    "name, codec",
    [("a.webm", "libvpx"), ("a.webm", "libvpx-vp9"), ("a.mp4", "libx265"), ("a.mkv", "libx265"), ("a.mp4", "libx264")],
)
def test_seeking_gives_what_a_straight_read_gives(tmp_path, name, codec):
    path = encode(tmp_path / name, counting(130), codec, times=3 + np.arange(130) / 25)
    assert [number_of(frames_at(path, [(n + 0.5) / 25], 48)[0]) for n in range(55, 135)] == [
        *range(55, 130),
        *[129] * 5,
    ]


def noisy(count):
    random = np.random.default_rng(0)
    for picture in counting(count):
        picture[26:34] = random.integers(0, 255, (8, 96, 3))
        yield picture


@pytest.mark.parametrize(
    "name, codec",
    [("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.ts", "libx264"), ("a.mp4", "libx264"), ("a.avi", "mpeg4")],
)
@pytest.mark.parametrize(
    "read", [measure, Clip, lambda path: list(Sampler(path, 5, 48))], ids=["measure", "clip", "sampler"]
)
def test_a_cut_file_ends_where_it_really_ends_and_says_so_once(tmp_path, name, codec, read, caplog):
    front = {"container_options": {"movflags": "faststart"}} if name == "a.mp4" else {}
    path = encode(tmp_path / name, noisy(200), codec, **front)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    shortfall = survey(path, warn=False).shortfall
    assert not caplog.messages
    read(path)
    said = list(caplog.messages)
    count, duration = measure(path)
    assert 50 < count < 130 and duration == pytest.approx(count / 25, abs=0.2)
    assert numbers(Sampler(path, 25, 48))[:45] == list(range(45))
    if name != "a.ts":  # which states no length
        assert f"{name} ends at {duration:.1f} s, but its header says 8.0 s" in shortfall
        assert said == caplog.messages == [shortfall]


@pytest.mark.parametrize(
    "name, codecs, options",
    [
        ("a.mp4", ("libx264", "aac"), {}),
        ("a.mp4", ("libx264", "aac"), {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", ("libx264", "aac"), {}),
        ("a.mkv", ("libx264", "ac3"), {"live": "1"}),
        ("a.webm", ("libvpx", "libopus"), {}),
        ("a.webm", ("libvpx", "libopus"), {"live": "1"}),
        ("a.avi", ("mpeg4", "ac3"), {}),
    ],
)
def test_sound_that_runs_on_is_no_shortfall(tmp_path, name, codecs, options):
    extent = survey(with_sound(tmp_path / name, noisy(50), 0, 0, 5, codecs, container_options=options))
    assert extent.count == 50 and extent.shortfall is None


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize("times", [[0, 0.04, 0.08, 2, 6, 6.04], [0, 3, 3.04, 3.08, 3.12, 9], [7, 8, 9, 10, 11, 12]])
def test_a_variable_rate_is_no_shortfall(tmp_path, suffix, times):
    codec = "mpeg4" if suffix == "avi" else "libx264"
    assert survey(encode(tmp_path / f"a.{suffix}", counting(6), codec, times)).shortfall is None


def test_a_file_trimmed_without_encoding_is_no_shortfall(tmp_path):
    path = encode(tmp_path / "a.mp4", counting(100), times=np.arange(100) / 25 - 2)  # an edit list hides the first half
    assert survey(path) == video.Extent(50, 0, pytest.approx(2), None)
    assert numbers(frames_at(path, [0], 48)) == [50]


@pytest.mark.parametrize(
    "name, codec", [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.ts", "libx264")]
)
@pytest.mark.parametrize("garbage", [bytes(8000), np.random.default_rng(0).bytes(8000)], ids=["zeros", "noise"])
def test_damage_half_way(tmp_path, name, codec, garbage):
    path = encode(tmp_path / name, noisy(200), codec)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(garbage)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        measure(path)


def test_files_with_no_picture(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    with av.open(str(tmp_path / "sound.mp4"), "w") as file:
        stream, frame = (
            file.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f"), "fltp", "mono"),
        )
        frame.sample_rate = 8000
        file.mux([*stream.encode(frame), *stream.encode()])
    for name, reason in {
        "empty": "is empty",
        "text": "cannot be read as a video",
        "sound": "has no video in it, only sound",
    }.items():
        with pytest.raises(InputError, match=f"{name}.mp4 {reason}"):
            measure(tmp_path / f"{name}.mp4")


@pytest.mark.parametrize("count, expected", [(1, [0] * 8), (3, [0, 1, 2, 2, 2, 2, 2, 2])])
def test_short_grey_and_odd(tmp_path, count, expected):
    clip = Clip(encode(tmp_path / "a.mkv", counting(count, height=47, width=97), "ffv1", pixels="gray"))
    assert numbers(clip.pictures(View().test_frames(clip.total, 1)[0], 47)) == expected


def test_folder_of_numbered_pictures(tmp_path):
    for number in range(1, 17):
        Image.fromarray(numbered(number)).save(tmp_path / f"frame{number}.{'jpg' if number % 2 else 'PNG'}")
    clip = Clip(tmp_path)
    assert numbers(clip.pictures(View().test_frames(clip.total, 1)[0], 48)) == list(range(2, 17, 2))


@pytest.mark.parametrize("n_frames", [1, 8])
def test_a_step_is_centred_on_its_time(tmp_path, n_frames):
    path = encode(tmp_path / "a.mp4", (np.full((16, 16, 3), 255 * (50 <= n < 100), np.uint8) for n in range(150)))
    light = Extractor.create(nn.Identity(), rate=5, size=2, n_frames=n_frames)(path)
    weights = light.values.mean(axis=1) - light.values.min(axis=0).mean()
    assert np.average(light.clock.centres(30), weights=weights) == pytest.approx(3, abs=0.04)


def test_real_avi_files(real_data):
    for name, last_labelled in {"running": 335, "walking": 555}.items():
        count, duration = measure(real_data / f"kth/person01_{name}_d1_uncomp.avi")
        assert count == last_labelled and duration == pytest.approx(count / 25)
