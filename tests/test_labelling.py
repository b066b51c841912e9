"`tcm label`: its table, its server, and its page in a real browser."

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, encode, number_of, numbered
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from tcm.analysis.label import label
from tcm.analysis.label_file import Bar, splice
from tcm.core.errors import InputError
from tcm.core.outputs import locked
from tcm.generated import render_videos
from tcm.io.labels.read import read_labels
from tcm.io.video import frames_at

STRETCHES = pd.DataFrame({"video": ["a", "a", "b"], "start": [2, 5, 0], "end": [5, 8, 4]})


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    "Ten seconds each, in a format that no browser plays."
    folder = tmp_path_factory.mktemp("videos")
    for name in "ab":
        encode(folder / f"{name}.avi", map(numbered, range(250)), "mpeg4", options={"qmin": "1", "qmax": "2"})
    return folder


class Client:
    def __init__(self, served):
        self.url = served.url

    def ask(self, path, sent=None):
        request = Request(
            self.url.replace("/?", f"/{path}?"), sent and json.dumps(sent).encode(), method="PUT" if sent else "GET"
        )
        return urlopen(request).read()

    def view(self, number):
        return json.loads(self.ask(f"stretches/{number}"))

    def save(self, number, bars, done=True, version=None):
        bars = [bar if isinstance(bar, dict) else dict(zip(["label", "start", "end", "subject"], bar)) for bar in bars]
        self.ask(
            f"stretches/{number}", {"version": version or self.view(number)["version"], "done": done, "bars": bars}
        )


@contextmanager
def serving(videos, out, stretches=STRETCHES, **options):
    served = label(videos, out, stretches, **options)
    try:
        yield Client(served)
    finally:
        served.stop()


def saved(path, *more):
    table = read_labels(path).settle().table.sort_values(["video", "start", "label"])
    return table[["video", "label", "start", "end", *more]].to_numpy().tolist()


def test_a_clip_shows_the_videos_own_frames(videos, tmp_path):
    with serving(videos, tmp_path / "labels.csv") as client:
        (tmp_path / "clip.mp4").write_bytes(client.ask("clips/1"))
        since = client.view(1)["panel"]["since"]
    pictures = frames_at(tmp_path / "clip.mp4", np.array([5.02, 7.98]) - since, 48)
    assert list(map(number_of, pictures)) == [125, 199]


def test_only_finished_stretches_count(videos, tmp_path):
    with serving(videos, out := tmp_path / "labels.csv") as client:
        client.save(0, [("=dig", 3, 5, "left"), ("bite", 4, 4)])
        client.save(1, [("=dig", 5, 6, "left")], done=False)
        client.save(2, [("run", 1, 2)], done=False)
        assert client.view("next")["number"] == 1 and len(client.view(2)["bars"]) == 1
        assert read_labels(out).segments["video"].tolist() == ["a", "a"] and "'=dig" in out.read_text()
        client.save(1, client.view(1)["bars"])
        client.save(2, [])
    assert saved(out, "subject") == [
        ["a", "[watched]", 2, 8, ""],
        ["a", "=dig", 3, 6, "left"],
        ["a", "bite", 3.5, 4.5, ""],
        ["b", "[watched]", 0, 4, ""],
    ]


def test_edits_made_elsewhere_are_kept(videos, tmp_path):
    out = tmp_path / "labels.csv"
    out.write_text(
        "\ufeffVideo;Label;Start;End;Split;Cost;\r\na.avi;dig;3,5;9;test;-3;\r\nother;run;1;2;train;;\r\n", newline=""
    )
    with serving(videos, out) as client:
        first = client.view(0)
        assert first["done"] and [(bar["start"], bar["end"]) for bar in first["bars"]] == [(3.5, 5)]
        client.save(2, [("run", 1, 2)])
        out.write_text(out.read_text() + "a,sit,0,1,test,\n")  # in another stretch
        client.save(0, [first["bars"][0] | {"start": 3}], version=first["version"])
        assert ["a.avi", "dig", 3, 9, "test", -3] in pd.read_csv(out).to_numpy().tolist()
        stale = client.view(0)["version"]
        out.write_text(theirs := out.read_text() + "a,sit,2,3,test,\n")
        with pytest.raises(HTTPError, match="409"):
            client.save(0, [], version=stale)
        assert out.read_text() == theirs
        client.save(1, [], done=False)
    assert [row[1:] for row in saved(out, "split") if row[0] == "a"] == [
        ["[watched]", 0, 5, "test"],
        ["sit", 0, 1, "test"],
        ["sit", 2, 3, "test"],
        ["dig", 3, 5, "test"],
        ["[watched]", 8, 10, "test"],
        ["dig", 8, 9, "test"],
    ]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=5), st.integers(0, 20), st.integers(1, 9))
def test_splicing_changes_only_its_stretch(spans, start, length):
    old = [Bar(label="dig", start=first, end=first + seconds) for first, seconds in spans]
    new = [Bar(label="dig", start=start, end=start + 1)]
    spliced = splice(old, new, start, start + length)
    for time in np.arange(30) + 0.5:
        source = new if start < time < start + length else old
        assert sum(bar.start < time < bar.end for bar in spliced) == sum(bar.start < time < bar.end for bar in source)


@pytest.mark.parametrize("text", ["time,dig\n0,1\n", "my notes", "video,label,start,end,score\na,dig,1,2,0.5\n"])
def test_other_files_are_left_alone(videos, tmp_path, text):
    (out := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match="labels.csv"):
        label(videos, out)
    assert out.read_text() == text


def test_the_servers_guards(videos, tmp_path):
    with serving(videos, out := tmp_path / "labels.csv") as client:
        assert client.url.startswith("http://127.0.0.1:")
        for path in ["", "stretches/0", "clips/0"]:
            with pytest.raises(HTTPError, match="403"):
                urlopen(client.url.partition("?")[0] + path + "?token=é".encode("ascii", "backslashreplace").decode())
        for path in ["clips/3", "clips/..%2Fa.avi", "labels.csv"]:
            with pytest.raises(HTTPError, match="404"):
                client.ask(path)
        for bar in [("dig", 1, 3), ("[Watched]", 2, 3), ("dig", 4, 3)]:
            with pytest.raises(HTTPError, match="400"):
                client.save(0, [bar])
        label(videos, out).stop()  # as when a notebook's cell is run again
    with locked(out), pytest.raises(InputError, match="another command"):
        label(videos, out)
    assert not out.exists()
    for stretches, is_same in [(STRETCHES, True), (STRETCHES[::-1], False)]:
        with serving(videos, out, stretches) as again:
            assert (again.url == client.url) == is_same


def test_proposals_are_shown_except_in_a_blind_check(run, generated, tmp_path):
    encode(tmp_path / "test00.mp4", map(numbered, range(1500)))
    options = {"run": run, "inputs": generated / "features"}
    stretch = pd.DataFrame({"video": ["test00"], "start": 0, "end": 40})
    with serving(tmp_path, tmp_path / "blind.csv", stretch.assign(chance=0.1), **options) as client:
        assert client.view(0)["bars"] == [] and "flash" in client.view(0)["classes"]
    with serving(tmp_path, out := tmp_path / "labels.csv", stretch, **options) as client:
        proposed = client.view(0)["bars"]
        assert len(proposed) > 1 and not out.exists()
        client.save(0, proposed[1:])
    assert len(read_labels(out).segments) == len(proposed) - 1 and read_labels(out).table["from_model"].all()


def start_command(*words):
    command = [sys.executable, "-c", "from tcm.cli import main; main()", "label", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return process, re.search(r"http\S+", process.stdout.readline())[0]


def step_to(page, second):
    "With the arrow keys."
    now, rate = page.evaluate("[player.time, player.rate]")
    seconds, frames = divmod(round(abs(second - now) * rate), round(rate))
    arrow = "ArrowRight" if second > now else "ArrowLeft"
    for key in [f"Shift+{arrow}"] * seconds + [arrow] * frames:
        page.keyboard.press(key)


@pytest.mark.slow
def test_labelling_by_keyboard_through_a_reload_and_a_kill(page, tcm, tmp_path):
    truth = render_videos(tmp_path, {"train": 3}, seconds=20).query("video != 'train02'")
    classes, out = sorted(set(truth["label"])), tmp_path / "mine.csv"
    words = [tmp_path / "videos", "--out", out, "--classes", ",".join(classes)]
    process, url = start_command(*words)
    try:
        page.goto(url)
        for video, rows in truth.groupby("video"):
            expect(page.locator("#name")).to_have_text(video)
            page.wait_for_function("player.video.readyState > 0")
            for place, row in enumerate(rows.itertuples()):
                if (video, place) == ("train00", 1):
                    expect(page.locator("#status")).to_have_text("Saved")
                    page.reload()
                    expect(page.locator(".bar")).to_have_count(1)
                    page.wait_for_function("player.video.readyState > 0")
                if (video, place) == ("train01", 1):
                    process.kill()
                    process.wait()
                page.keyboard.press("ArrowRight")  # which pauses it
                for second in (row.start, row.end):
                    step_to(page, second)
                    page.keyboard.press(str(1 + classes.index(row.label)))
            for key in ["Shift+Digit1", "Delete", "Control+z", "Control+z"]:  # a slip, taken back
                page.keyboard.press(key)
            if video == "train01":
                expect(page.locator("#status")).to_have_text("Not saved")
                process, again = start_command(*words)
                assert again == url
            step_to(page, 20)
            page.keyboard.press("Enter")
        expect(page.locator("#progress")).to_have_text("Stretch 3 of 3. 2 done so far.", timeout=20_000)
        page.keyboard.press("1")  # and it is left half made
        expect(page.locator("#status")).to_have_text("Saved")
    finally:
        process.kill()
    made = read_labels(out).segments.sort_values(["video", "start"])
    truth = truth.sort_values(["video", "start"])
    assert made["label"].tolist() == truth["label"].tolist()
    assert np.allclose(made[["start", "end"]], truth[["start", "end"]], atol=0.07)
    said = tcm("train", tmp_path / "videos", out, "--out", tmp_path / "run", "--encoder", "learn", *QUICK).err
    assert "need more examples" in said and (tmp_path / "run/model.safetensors").exists()


@pytest.mark.slow
def test_dragging_subjects_and_a_conflict(page, videos, tmp_path):
    with serving(videos, out := tmp_path / "labels.csv", classes=["dig"], subjects=["left", "right"]) as client:
        page.goto(client.url)
        page.wait_for_function("player.video.readyState > 0")
        for key in [".", "Shift+ArrowLeft", "1", "Shift+ArrowRight", "Shift+ArrowRight", "1"]:
            page.keyboard.press(key)
        panel = page.locator(".panel").bounding_box()
        since, until = page.evaluate("[timeline.since, timeline.until]")
        page.locator(".edge.end").hover()
        page.mouse.down()
        page.mouse.move(panel["x"] + panel["width"] * (4.02 - since) / (until - since), panel["y"], steps=3)
        page.mouse.up()
        for key in [".", "1", "ArrowRight", "ArrowRight", "Shift+ArrowLeft", "Enter"]:  # going back ends that bout
            page.keyboard.press(key)
        expect(page.locator("#trouble")).to_contain_text("not seen this stretch to its end")
        for _ in range(30):  # held down, which must finish only this one
            page.keyboard.down("Enter")
            page.wait_for_timeout(30)
        expect(page.locator("#progress")).to_have_text("Stretch 2 of 3. 1 done so far.")
        assert saved(out, "subject") == [
            ["a", "[watched]", 2, 5, ""],
            ["a", "dig", 2, 4, "right"],
            ["a", "dig", 4, 4.08, "left"],
        ]
        page.keyboard.press("ArrowRight")
        out.write_text(theirs := out.read_text() + "a,sit,6,7,\n")
        step_to(page, 6)
        page.keyboard.press("1")
        expect(page.locator("#trouble")).to_contain_text("changed elsewhere")
        expect(page.locator(".bar")).to_have_attribute("title", "sit, 6.00 to 7.00 s")
        assert out.read_text() == theirs
