import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import SMALL_DETECTOR
from hypothesis import settings

from tcm.cli import main
from tcm.core.errors import log
from tcm.generated import generate_features, render_motion_clips
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
logging.getLogger("libav").setLevel("CRITICAL")  # an older torchvision switches the decoder's own messages on


class Result(NamedTuple):
    failed: bool
    out: str
    err: str


@pytest.fixture
def tcm(capsys):
    "Run a command in this process. Any exception that would reach a user as a traceback fails the test."

    def run(*arguments, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        log.handlers, log.propagate = [], True
        log.setLevel("NOTSET")
        out, err = capsys.readouterr()
        result = Result(bool(stop.value.code), out, f"{err}{stop.value.code or ''}")
        assert result.failed == fails, result.err
        return result

    return run


@pytest.fixture(scope="session")
def real_data():
    if "TCM_DATA" not in os.environ:
        pytest.skip("TCM_DATA is not set")
    return Path(os.environ["TCM_DATA"])


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    "`features/` at 5 steps a second, and `labels.csv`. Copy before changing."
    folder = tmp_path_factory.mktemp("generated")
    generate_features(folder, {"train": 8, "val": 2, "test": 2})
    return folder


@pytest.fixture(scope="session")
def run(generated, tmp_path_factory):
    from tcm.train.detector import train_detector

    folder = tmp_path_factory.mktemp("run")
    train_detector(generated / "features", generated / "labels.csv", folder, rate=5, epochs=5, **SMALL_DETECTOR)
    return folder


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    render_motion_clips(folder, {"train": 4, "val": 2, "test": 1})
    return folder


@pytest.fixture
def read(tmp_path):
    "Save a label file, and read it."

    def run(content, name="labels.csv", known=(), **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(tmp_path / name, LabelOptions(**options), known)

    return run


@pytest.fixture
def page():
    "A tab of Chromium at a laptop's width, in which no script may fail and nothing may come from the network."
    from playwright.sync_api import sync_playwright

    if not (browser := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_page(viewport={"width": 1280, "height": 720})
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert errors == [] and all(url.startswith(("file:", "data:", "blob:", "http://127.0.0.1:")) for url in requests)
