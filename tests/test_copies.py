"Copies of a video are recognised, and recordings that only resemble each other are not."

import base64
import time
from fractions import Fraction
from itertools import combinations

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from tcm.io.copies import alike, signature
from tcm.io.video import write_video


def remux(original, copy):
    with av.open(original) as source, av.open(copy, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.dts is not None:
                packet.stream = stream
                target.mux(packet)


def reencode(original, copy, codec="libx264", scale=1.0, speed=1.0, **options):
    "With `scale` times the width and height, and `speed` times the frame rate, by FFmpeg's own filters."
    with av.open(original) as source, av.open(copy, "w") as target:
        video = source.streams.video[0]
        rate = Fraction(video.average_rate * speed).limit_denominator(1001)
        stream = target.add_stream(codec, rate=rate, options=options)
        width, height = (int(side * scale) // 2 * 2 for side in (video.codec_context.width, video.codec_context.height))
        stream.codec_context.width, stream.codec_context.height = width, height
        graph = av.filter.Graph()
        filters = [graph.add("fps", str(rate)), graph.add("scale", f"{width}:{height}"), graph.add("buffersink")]
        graph.link_nodes(graph.add_buffer(template=video), *filters).configure()
        for frame in [*source.decode(video), None]:
            graph.push(frame)
        with pytest.raises(av.EOFError):
            while frame := graph.pull():
                frame.pict_type = 0
                target.mux(stream.encode(frame))
        target.mux(stream.encode())


COPIES = {
    "remux.mkv": remux,
    "crf32.mp4": lambda *paths: reencode(*paths, crf="32"),
    "mpeg4.avi": lambda *paths: reencode(*paths, "mpeg4", qmin="6", qmax="6"),
    "half size.mkv": lambda *paths: reencode(*paths, scale=0.5),
    "half rate.mp4": lambda *paths: reencode(*paths, speed=0.5),
    "higher rate.mp4": lambda *paths: reencode(*paths, speed=1.2, crf="28"),
}


def trial(seed, seconds=20, arrives=0):
    "Every trial has the same title card, floor, clock and lights. Only a faint animal's path is its own."
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:64, :64]
    floor = 100 + 30 * np.sin(rows / 7) * np.cos(columns / 9)
    place = random.uniform(20, 50, 2)
    for second in np.arange(0, seconds, 0.1):
        place = (place + random.normal(0, 1, 2)).clip(16, 58)
        animal = 50 * (4 - np.hypot(rows - place[0], columns - place[1])).clip(0, 1) * (second >= arrives)
        picture = (floor + animal) * (0.6 if second % 10 > 7 else 1) + random.normal(0, 2, floor.shape)
        if second < 4:
            picture = 255.0 * ((rows // 8 + columns // 8) % 2)
        image = Image.fromarray(picture.clip(0, 255).astype(np.uint8))
        ImageDraw.Draw(image).text((2, -1), f"12:00:{int(second) % 60:02}", 255)
        yield np.array(image.convert("RGB"))


def signed(folder):
    return {path.name: signature(path) for path in folder.iterdir()}


def test_copies_match_and_other_trials_do_not(tmp_path):
    for seed in range(4):
        write_video(tmp_path / f"{seed}.mp4", trial(seed), 10)
    for name, make in COPIES.items():
        make(tmp_path / "0.mp4", tmp_path / name)
    pairs = set(alike(signed(tmp_path)))
    assert {("0.mp4", name) for name in COPIES} <= pairs <= set(combinations(sorted(["0.mp4", *COPIES]), 2))


def test_a_long_empty_start_does_not_hide_a_copy_and_empty_trials_match_nothing(tmp_path):
    for seed, arrives in enumerate([90, 90, 999, 999]):
        write_video(tmp_path / f"{seed}.mp4", trial(seed, 100, arrives), 10)
    reencode(tmp_path / "0.mp4", tmp_path / "copy.mp4", crf="28")
    signatures = signed(tmp_path)
    assert alike(signatures) == [("0.mp4", "copy.mp4")]
    assert signatures["2.mp4"] == signatures["3.mp4"] == ""


def test_generated_clips_of_one_class_are_no_copies(clips):
    signatures = {path.name: signature(path) for path in clips.rglob("*.mp4")}
    assert all(signatures.values()) and alike(signatures) == []


def test_folders_of_pictures_and_broken_files(tmp_path):
    pictures = list(trial(0, 10))
    write_video(tmp_path / "video.mp4", pictures, 25)
    (tmp_path / "pictures").mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"pictures/{number}.png")
    (tmp_path / "broken.mp4").write_text("junk")
    assert alike(signed(tmp_path)) == [("pictures", "video.mp4")]
    assert alike({"a": "", "b": ""}) == []


@pytest.mark.slow
def test_pairs_are_found_among_many_in_linear_time():
    def seconds_for(count):
        random = np.random.default_rng(0)
        signs = random.random((count, 1536)) < 0.5
        signs[1:100:2] = signs[0:100:2] ^ (random.random((50, 1536)) < 0.15)
        one_camera = bytes([100] * 67 + [18])
        texts = [base64.b64encode(np.packbits(row).tobytes() + one_camera).decode() for row in signs]
        start = time.process_time()
        pairs = alike({f"{n:05}": text for n, text in enumerate(texts)})
        assert pairs == [(f"{n:05}", f"{n + 1:05}") for n in range(0, 100, 2)]
        return time.process_time() - start

    assert seconds_for(20_000) < 30 * seconds_for(2_000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["words", "urfd", "falls", "reels", "night", "ucf4"])
def test_real_recordings_match_their_copies_alone(real_data, tmp_path, name):
    paths = sorted((real_data / name).rglob("*.mp4"))
    signatures = {str(path): signature(path) for path in paths}
    original = {str(path): path for path in paths}
    expected = set()
    for number, path in enumerate(paths[:: len(paths) // 5][:5]):
        for kind, make in COPIES.items():
            make(path, copy := tmp_path / f"{number} {kind}")
            signatures[str(copy)] = signature(copy)
            original[str(copy)] = path
            expected.add(tuple(sorted([str(path), str(copy)])))
    pairs = alike(signatures)
    assert [(first, second) for first, second in pairs if original[first] != original[second]] == []
    assert len(expected - set(pairs)) <= 3
