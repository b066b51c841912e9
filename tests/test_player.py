"The report's player and `tcm.show`, in a real browser."

import pandas as pd
import pytest
from helpers import encode, numbered
from playwright.sync_api import expect

from tcm.inference.evaluate import evaluate
from tcm.io.video import write_video
from tcm.viz.player import show
from tcm.viz.report import report

pytestmark = pytest.mark.slow
NAME = "pen <b> #1 & 100%"


@pytest.fixture
def opened(page, run, generated, tmp_path):
    "A report on two videos, after its folder has been moved. Only the first is drawn, and a browser can play only it."
    (folder := tmp_path / "study").mkdir()
    write_video(folder / f"videos/{NAME}.mp4", map(numbered, range(300)), rate=5)
    encode(folder / "videos/test01.avi", map(numbered, range(25)), "mpeg4")
    inputs = {NAME: generated / "features/test00.npy", "test01": generated / "features/test01.npy"}
    labels = pd.read_csv(generated / "labels.csv").replace("test00", NAME)
    unfindable = pd.DataFrame(
        {"video": "test01", "label": "</script>", "start": [3, 40], "end": [5, 42], "split": "test"}
    )
    report(
        run, inputs, folder / "report.html", pd.concat([labels, unfindable]), videos=folder / "videos", most_videos=1
    )
    page.goto((folder.rename(tmp_path / "moved") / "report.html").as_uri())
    return page


def playhead(section):
    "The second at which the line stands."
    line, panel = section.locator(".playhead").bounding_box(), section.locator(".panel").bounding_box()
    return 60 * (line["x"] - panel["x"]) / panel["width"]


def test_watching(opened):
    page, first = opened, opened.locator("section").first
    expect(first.locator("h3")).to_have_text(NAME)
    first.locator(".lane", has_text="flash").locator(".lower").last.click()
    start, end = page.evaluate("[chosen.start, chosen.end]")
    page.wait_for_function(f"player.video.paused && player.time >= {end - 0.2}")
    assert page.evaluate("player.video.played.start(0)") == pytest.approx(start - 1, abs=0.25)  # the lead-in
    assert playhead(first) == pytest.approx(end, abs=0.6)

    box = first.locator(".panel").bounding_box()
    first.locator(".panel").dispatch_event("click", {"clientX": box["x"] + box["width"] * 15.1 / 60})
    for key, second in [("ArrowRight", 15.2), ("Shift+ArrowLeft", 14.2)]:
        page.keyboard.press(key)
        assert page.evaluate("player.time") == pytest.approx(second) == pytest.approx(playhead(first), abs=0.2)
    page.keyboard.press("-")
    assert page.evaluate("player.video.playbackRate") == 0.5
    expect(page.locator("#now")).to_have_text(NAME)
    expect(page.locator("#trouble")).to_be_empty()


def test_every_count_can_be_stepped_through(opened, run, generated):
    page, second = opened, opened.locator("section").nth(1)
    expect(second).to_be_hidden()
    for button in page.locator("[data-show]").all():
        button.click()
        expect(page.locator("#count")).to_have_text(f"1 of {button.inner_text()}")
    page.select_option("#label", "")
    page.select_option("#kind", "detections")
    by_class = evaluate(run, generated / "features")["agreement"]["by_class"]
    expect(page.locator("#count")).to_contain_text(str(sum(row["found_bouts"] for row in by_class.values())))

    row = page.locator(".cards tr", has_text="</script>")
    expect(row).to_contain_text("Never found, too few to judge")
    row.locator("button").click()
    page.keyboard.press("n")
    expect(page.locator("#trouble")).to_contain_text("cannot play ./videos/test01.avi")
    page.reload()
    expect(page.locator("#now")).to_have_text("test01: </script>, 0:40 to 0:42, missed")
    expect(page.locator("#count")).to_have_text("2 of 2")
    bar, player = second.locator(".chosen").bounding_box(), page.locator("#player").bounding_box()
    assert player["y"] + player["height"] < bar["y"] < 720


def test_nothing_is_off_a_phones_screen(opened):
    opened.set_viewport_size({"width": 390, "height": 800})
    assert opened.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_notebooks_player_plays_what_a_browser_cannot(page, tmp_path):
    encode(tmp_path / "pen.avi", map(numbered, range(200)), "mpeg4")
    found = pd.DataFrame({"video": "pen", "label": ["dig", "run"], "start": [0.5, 5], "end": [1, 5.5], "score": 0.8})
    page.set_content(show(tmp_path / "pen.avi", found, start=3)._repr_html_())
    frame = page.frames[1]
    frame.locator(".bar").click()  # the only one after 3 s
    frame.wait_for_function("player.video.videoWidth == 96 && player.video.paused && player.time >= 5.5")
    assert frame.evaluate("player.time") < 6.2
