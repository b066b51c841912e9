"Every command and snippet in the docs runs: here, or in test_benchmarks.py and test_install.py."

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, commands, person, snippets, torchrun

from tcm.analysis.label_server import Served
from tcm.cli import app
from tcm.generated import generate_features, render_motion_clips, render_videos
from tcm.io.video import Sampler, write_video

PAGES = ["index", "guides/own_videos", "guides/own_clips", "guides/files", "guides/settings", "guides/long_runs"]
PAGES += ["guides/study", "guides/subjects"]
ALL_PAGES = [path.relative_to(ROOT / "nbs").with_suffix("").as_posix() for path in (ROOT / "nbs").rglob("[!.]*.ipynb")]


def test_no_page_with_commands_is_forgotten():
    assert {page for page in ALL_PAGES if snippets(page, "(?:sh|python)")} == {*PAGES, "guides/benchmarks"}


def test_links_between_notebooks_and_the_sidebar():
    sidebar = (ROOT / "_quarto.yml").read_text()
    for page in ALL_PAGES:
        path = ROOT / "nbs" / f"{page}.ipynb"
        assert f"{page}.ipynb" in sidebar or f"{path.parent.name}/*.ipynb" in sidebar, page
        for target in re.findall(r"\]\(([\w./]+\.(?:ipynb|png))", path.read_text("utf-8")):
            assert (path.parent / target).exists(), f"{page} links to {target}"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    "The files that the docs speak of."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Served, "wait", Served.stop)
    Path("animals.csv").write_text("video,group\ntrain00,a\ntrain01,b\ntrain02,a\ntrain03,b\ntest00,a\n")
    generate_features(tmp_path, {"train": 2, "test": 1}, seconds=16)
    (tmp_path / "features").rename("tracks")
    render_videos(tmp_path, {"train": 2, "test": 1}, seconds=16)
    render_motion_clips(tmp_path / "clips", {"train": 2, "test": 1})
    render_videos(tmp_path / "later", {"new": 1}, seconds=16, seed=1)
    shutil.move("later/videos/new00.mp4", "new.mp4")


def run(tcm, words):
    training = [word for word in words if word.startswith("train")]
    words = words + ["--epochs", "1"] * bool(training) + ["--set", "updates_per_epoch=4"] * (training == ["train"])
    if "--minutes" in words:
        words[words.index("--minutes") + 1] = "1"
    if words[0] == "torchrun":
        torchrun(*words[1:])
    elif words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), flags=re.MULTILINE)
    else:
        tcm(*words[1:])
    if words[1] == "label" and Path("truth.csv").exists():  # what the person would have done on the page
        stretches, out = (Path(words[words.index(option) + 1]) for option in ("--stretches", "--out"))
        earlier = [pd.read_csv(out)] if out.exists() else []
        pd.concat([*earlier, person(pd.read_csv("truth.csv"), pd.read_csv(stretches))]).to_csv(out, index=False)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_page(tcm, lab, page):
    if page in ("index", "guides/study"):  # which begin with no labels, and need more time than the others have
        shutil.rmtree("videos")
        render_videos(Path(), {"train": 4}, seconds=45).drop(columns="split").to_csv("truth.csv", index=False)
        Path("labels.csv").unlink()
    if page == "guides/subjects":
        Path("sensors").mkdir()
        for video in Path("videos").iterdir():
            frames = np.array(list(Sampler(video, 10, 48)))
            write_video(Path("pens", video.name), np.dstack([frames, frames[::-1]]), 10)
            np.save(f"sensors/{video.stem}.npy", frames.mean(axis=(1, 2)))
        labels = pd.read_csv("labels.csv")
        backwards = labels.assign(start=16 - labels["end"], end=16 - labels["start"], subject="right")
        pd.concat([labels.assign(subject="left"), backwards]).to_csv("pens.csv", index=False)
    for words in commands(page):
        run(tcm, words)
    for code in snippets(page, "python"):
        exec(code, {})


@pytest.mark.slow
def test_the_examples_in_help(tcm, lab):
    for command in app.registered_commands:
        if command.name == "sample":  # which needs time that is not labelled
            shutil.copy("new.mp4", "videos")
        if command.name != "demo":
            run(tcm, command.epilog.split()[1:])
