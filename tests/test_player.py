"The report's player, in a real browser."

import shutil

import pandas as pd
import pytest
from helpers import encode, numbered
from playwright.sync_api import expect, sync_playwright

from tcm.io.video import write_video
from tcm.viz.report import report

pytestmark = pytest.mark.slow
BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
NAME = "pen <b> #1 & 100%"


@pytest.fixture
def page(run, generated, tmp_path):
    "A report on two videos, of which a browser can play the first, after its folder has been moved."
    if not (browser := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("Chromium is not installed")
    (folder := tmp_path / "study").mkdir()
    write_video(folder / f"videos/{NAME}.mp4", map(numbered, range(300)), rate=5)
    encode(folder / "videos/test01.avi", map(numbered, range(25)), "mpeg4")
    inputs = {NAME: generated / "features/test00.npy", "test01": generated / "features/test01.npy"}
    labels = pd.read_csv(generated / "labels.csv").replace("test00", NAME)
    report(run, inputs, folder / "report.html", labels, videos=folder / "videos")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder.rename(tmp_path / "moved") / "report.html").as_uri())
        yield page
    assert errors == [] and all(url.startswith(("file:", "data:")) for url in requests)


def playhead(section):
    "The second at which the line stands."
    line, panel = section.locator(".playhead").bounding_box(), section.locator(".panel").bounding_box()
    return 60 * (line["x"] - panel["x"]) / panel["width"]


def test_watching_and_stepping(page):
    first, second = (page.locator("section").nth(number) for number in range(2))
    expect(first.locator("h3")).to_have_text(NAME)
    bar = first.locator(".lane", has_text="flash").locator("[data-score]").last
    start, end = (float(bar.get_attribute(f"data-{name}")) for name in ("start", "end"))
    bar.click()
    page.wait_for_function(f"video.paused && video.currentTime >= {end}")
    assert page.evaluate("video.played.start(0)") == pytest.approx(start, abs=0.25)
    assert page.evaluate("video.currentTime") < end + 0.5 and playhead(first) == pytest.approx(end, abs=0.6)

    box = first.locator(".panel").bounding_box()
    first.locator(".panel").dispatch_event("click", {"clientX": box["x"] + box["width"] / 4})
    page.wait_for_function("!video.seeking && Math.abs(video.currentTime - 15) < 0.2")
    assert playhead(first) == pytest.approx(15, abs=0.2)
    expect(page.locator("#trouble")).to_be_empty()

    scores = sorted(page.locator("[data-score]").evaluate_all("bars => bars.map(bar => bar.dataset.score)"))
    for button, place in [("#next", 0), ("#next", 1), ("#next", 2), ("#previous", 1)]:
        page.click(button)
        expect(page.locator(".chosen")).to_have_attribute("data-score", scores[place])
        expect(page.locator("#now")).to_contain_text(f"{place + 1} of {len(scores)}")

    second.locator("[data-score]").first.click()
    expect(page.locator("#trouble")).to_contain_text("cannot play ./videos/test01.avi")
    bar.click()
    page.wait_for_function(f"video.videoWidth > 0 && video.currentTime >= {start} && video.currentTime < {end + 0.5}")
    expect(page.locator("#trouble")).to_be_empty()
