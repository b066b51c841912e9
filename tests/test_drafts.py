"Detections that come back as labels, from files that are edited as ELAN and BORIS would edit them."

import csv
import gzip
import json
import re
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest

from tcm.core.errors import InputError
from tcm.core.files import table_text
from tcm.core.outputs import write_output
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.tool_files import Media, boris_project, elan_document

ROWS = [["dig", 1.001, 2.0], ["dig", 5.0, 6.0], ["run", 8.0, 9.5]]
CLASSES = ["dig", "rest", "run"]
RECORD = {"status": "ok", "seconds": 30.0, "missing": [[12.0, 25.5]], "run": 'a "b" <é>'}
BOTH = pytest.mark.parametrize("suffix", [".eaf", ".boris"])


def write(path, rows=ROWS, video="pen"):
    found = pd.DataFrame(rows, columns=["label", "start", "end"]).assign(score=0.9)
    media = Media(None, 30, RECORD)
    if path.suffix == ".eaf":
        path.write_text(elan_document(video, found, media, CLASSES, path.parent), encoding="utf-8")
    else:
        path.write_text(boris_project(path, {video: found}, {video: media}, CLASSES))
    return path


def save(path, rows):
    "Replace the annotations, with other ids, order and layout. A row is a class, two times and perhaps ELAN's text."
    if path.suffix == ".boris":
        project = json.loads(path.read_text())
        for label, *_ in rows:
            project["behaviors_conf"][label] = {"code": label, "type": "State event"}
        events = [[time, "", label, "", "", 7] for label, *times in rows for time in times]
        project["observations"]["pen"]["events"] = sorted(events)
        path.write_text(json.dumps(project, sort_keys=True))
        return path
    root = ElementTree.parse(path).getroot()
    for part in (root.find("TIME_ORDER"), *root.iter("TIER")):
        del part[:]
    for label, start, end, *text in reversed(rows):
        tiers = {tier.get("TIER_ID"): tier for tier in root.iter("TIER")}
        tier = tiers[label] if label in tiers else ElementTree.SubElement(root, "TIER", TIER_ID=label)
        slots = [str(round(1000 * time)) for time in (start, end)]
        for slot in slots:
            ElementTree.SubElement(root.find("TIME_ORDER"), "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=slot)
        places = {"ANNOTATION_ID": f"{label}{start}", "TIME_SLOT_REF1": slots[0], "TIME_SLOT_REF2": slots[1]}
        item = ElementTree.SubElement(ElementTree.SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", places)
        ElementTree.SubElement(item, "ANNOTATION_VALUE").text = text[0] if text else label
    path.write_bytes(ElementTree.tostring(root))
    return path


def actions(labels):
    return labels.settle().segments.sort_values("start")[["label", "start", "end"]].to_numpy().tolist()


@BOTH
@pytest.mark.parametrize("rows", [ROWS, []])
def test_untouched_detections_are_results_and_not_labels(tmp_path, suffix, rows):
    path = save(write(tmp_path / f"found{suffix}", rows), rows)
    labels = read_labels(path, known=["Pen"])
    results = read_labels(path, known=["Pen"], as_results=True)
    assert labels.table.empty and labels.unlabelled == ["Pen"]
    assert labels.records == results.records == {"Pen": RECORD | {"classes": CLASSES}}
    assert results.problems == [] and results.videos() == ["Pen"] and actions(results) == rows
    with pytest.raises(InputError, match=r"nobody has changed.*\[watched\]"):
        labels.settle()


@BOTH
@pytest.mark.parametrize("rows", [[], ROWS[:2], [["dig", 1.002, 2.0], *ROWS[1:]], [*ROWS, ["[watched]", 0, 30]]])
def test_corrected_or_accepted_detections_are_labels(tmp_path, suffix, rows):
    labels = read_labels(save(write(tmp_path / f"found{suffix}"), rows))
    assert labels.videos() == ["pen"] and labels.table["from_model"].all() and actions(labels) == rows[:3]


@BOTH
@pytest.mark.parametrize("as_results", [False, True])
def test_a_sheet_wins_over_untouched_detections(tmp_path, suffix, as_results):
    write(tmp_path / f"found{suffix}")
    (tmp_path / "found.videos.csv").write_text("video,status,seconds\npen,ok,30\n")
    (tmp_path / "labels.csv").write_text("video,label,start,end\npen,dig,1,3\npen,[watched],0,20\n")
    labels = read_labels(tmp_path, as_results=as_results)
    assert actions(labels) == [["dig", 1, 3]] and not labels.table["from_model"].any() and not labels.unlabelled


@BOTH
@pytest.mark.parametrize("rows", [[], ROWS[1:], ROWS[:2]])
def test_a_conflicted_copy_is_a_clash(tmp_path, suffix, rows):
    shutil.copy(path := write(tmp_path / f"found{suffix}"), tmp_path / f"old (conflicted copy){suffix}")
    save(path, rows)
    with pytest.raises(InputError, match="clash.*conflicted copy"):
        read_labels(tmp_path).settle()
    assert actions(read_labels(tmp_path, LabelOptions(rater="found"))) == rows
    assert read_labels(tmp_path, LabelOptions(rater="old")).unlabelled == ["pen"]


def test_an_elan_file_is_read_by_the_classes_that_it_was_written_with(tmp_path):
    typed, moved, blank = ["dig", 1.001, 2, "run"], ["run", 5.1, 6, "dig"], ["dig", 11, 12, ""]
    new, note = ["climb", 14, 15, ""], ["notes", 0, 3, "too dark"]
    labels = read_labels(save(write(tmp_path / "found.eaf"), [typed, moved, blank, new, note]))
    said = " ".join(problem.message for problem in labels.problems)
    assert "new: climb" in said and "notes is new" in said
    assert actions(labels) == [["run", 1.001, 2], ["run", 5.1, 6], ["dig", 11, 12], ["climb", 14, 15]]
    noted = save(write(tmp_path / "found.eaf"), [*ROWS, note])
    assert read_labels(noted).unlabelled == read_labels(noted, LabelOptions(tiers=("dig",))).unlabelled == ["pen"]


def as_version_2(path):
    "What 0.2.0 wrote: no stamp, and encoded paths."
    text = re.sub(r'<PROPERTY NAME="tcm.*?</PROPERTY>|\. Keep this for tcm: .*(?=",\n)', "", path.read_text("utf-8"))
    write_output(path, text.replace("pen 1.mp4", "pen%201.mp4") if path.suffix == ".eaf" else text, overwrite=True)
    return path


@BOTH
def test_files_of_the_version_before_stamps(tmp_path, suffix):
    path = as_version_2(write(tmp_path / f"found{suffix}", video="pen 1"))
    assert read_labels(path).unlabelled == ["pen 1"]
    labels = read_labels(shutil.copy(path, tmp_path / f"copy{suffix}"))
    assert labels.records == {"pen 1": {"classes": CLASSES}} and labels.table["from_model"].all()
    assert actions(labels) == ROWS


def test_a_move_that_cannot_be_told_from_a_new_text(tmp_path):
    path = save(
        as_version_2(write(tmp_path / "found.eaf")), [ROWS[0], ["run", 5, 6, "dig"], ["run", 7, 7.5, ""], ROWS[2]]
    )
    with pytest.raises(InputError, match="says dig, but lies in the tier run"):
        read_labels(path).settle()
    for class_from, label in {"tier": "run", "value": "dig"}.items():
        assert actions(read_labels(path, LabelOptions(class_from=class_from)))[1:3] == [[label, 5, 6], ["run", 7, 7.5]]


@pytest.mark.parametrize("video", ["Trial 1", "10%41", "é"])
def test_elan_paths_are_written_and_read_as_they_are(tmp_path, video):
    path = write(tmp_path / "found.eaf", video=video)
    link = ElementTree.parse(path).find("HEADER/MEDIA_DESCRIPTOR").attrib
    assert link["RELATIVE_MEDIA_URL"] == f"./{video}.mp4" and link["MEDIA_URL"].endswith(f"/{video}.mp4")
    assert read_labels(path).unlabelled == [video]


def test_a_boris_project_compressed_or_exported(tmp_path):
    path = write(tmp_path / "found.boris")
    observation = json.loads(path.read_text())["observations"]["pen"]
    assert [event[5] for event in observation["events"]] == ["NA"] * 6
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/found.boris.gz").write_bytes(gzip.compress(save(path, ROWS[1:]).read_bytes()))
    assert actions(read_labels(tmp_path / "packed")) == ROWS[1:]

    def exported(table):
        with (tmp_path / "events.tsv").open("w", newline="") as file:
            csv.writer(file, delimiter="\t").writerows(table)
        return read_labels(tmp_path / "events.tsv")

    header = ["Observation id", "Description", "Source", "Behavior", "Start (s)", "Stop (s)", "Behavior type"]
    aggregated = [header, *(["pen", observation["description"], "player #1:pen.mp4", *row, "STATE"] for row in ROWS)]
    tabular = [["Player #1", "pen.mp4"], ["Description", observation["description"]], ["Time", "Behavior", "Status"]]
    tabular += [[time, label, kind] for label, *times in ROWS for time, kind in zip(times, ["START", "STOP"])]
    assert exported(aggregated).unlabelled == exported(tabular).unlabelled == ["pen"]
    assert exported(aggregated[:-1]).table["from_model"].tolist() == [True, True]


def test_a_list_of_detections_trains_and_stays_known_as_one(read):
    found = read("video,label,start,end,score\na,dig,1,2,0.9\na,dig,3,4,\nb,dig,3,4,\n")
    assert read(table_text(found.sheet())).table["from_model"].tolist() == [True] * 3
    results = {"results": {"a": [{"label": "dig", "segment": [1, 2], "score": 1.0}], "b": []}}
    assert read(json.dumps(results), "found.json").table["from_model"].tolist() == [True]
    mixed = read("video,label,start,end,from_model\na,dig,1,2,TRUE\na,dig,3,4,\nb,dig,3,4,False\n")
    assert mixed.table["from_model"].tolist() == [True, True, False]


def test_point_events_keep_their_moments(read):
    moments = [0.1, 0.3, 4, 4.5]
    labels = read("video,label,time\n" + "".join(f"a,peck,{time}\n" for time in moments), point_length=2)
    assert labels.table["moment"].tolist() == moments
    pd.testing.assert_frame_equal(read(table_text(labels.sheet())).sheet(), labels.sheet())
    assert read(table_text(labels.sheet()), point_length=0.2).table["end"].tolist() == pytest.approx(
        [0.2, 0.4, 4.1, 4.6]
    )
    assert read("video,label,start,end,moment\na,jump,1,5,2\n").table["moment"].isna().all()
