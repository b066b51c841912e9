"What labelling tools and per-frame data sets write."

import json
import subprocess
import sys

import pandas as pd
import pytest
from helpers import ROOT, rows

from tcm.core.errors import InputError
from tcm.io.labels.read import FORMATS, read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.labels.unmarked import mark_unlabelled
from tcm.io.labels.validation import check_fit
from tcm.io.labels.watched import marked_spans

DIG = [["pen", "dig", 2, 6, ""]]
ACTIVE = [int(4 <= frame < 12) for frame in range(16)]


def lines(header, row):
    return "\n".join(
        [
            header,
            *(row.format(n=n, on=on, off=1 - on, name="dig" if on else "background") for n, on in enumerate(ACTIVE)),
        ]
    )


PER_FRAME = {
    "pen.txt": lines("", "{name}").lstrip(),
    "pen.csv": lines("label", "{name}"),
    "pen_labels.csv": lines(",background,dig", "{n},{off},{on}"),
    "pen-phase.txt": lines("Frame\tPhase", "{n}\t{name}"),
    "pen-tool.txt": "Frame\tdig\n0\t0\n4\t1\n8\t1\n12\t0",
    "pen_annotations.csv": lines(
        "scorer,tail_end_x,in_zone,tail_end_y,Low_prob_detections_0.1,dig", "{n},1{n}.5,{off},0.{n}5,{off},{on}"
    ),
    "pen_gt.csv": lines("dig;rest", "{on};0").replace("1;0", "1;").replace("0;0", ";") + "\n;1",
    "all.csv": lines("video,frame,dig", "pen,{n},{on}"),
}


@pytest.mark.parametrize("name", PER_FRAME)
def test_per_frame_labels(read, name):
    assert [row for row in rows(read(PER_FRAME[name], name, fps=2)) if row[1] != "rest"] == DIG
    with pytest.raises(InputError, match="--fps"):
        read(PER_FRAME[name], name).settle()


def test_frames_that_nobody_labelled_are_not_background(read):
    labels = read(PER_FRAME["pen_labels.csv"], "pen.csv", fps=2)
    check_fit(labels, {"pen": 60})
    with pytest.raises(InputError, match="cover 8.0 s, but it lasts 60.0 s"):
        labels.settle()
    check_fit(labels := read(PER_FRAME["pen_labels.csv"], "pen.csv", fps=2), {"pen": 60}, trust=True)
    mark_unlabelled(labels, {"pen": 60})
    assert marked_spans(labels.settle().table)["pen"][0].tolist() == [0, 8]
    labels = read(PER_FRAME["pen_labels.csv"] + "\n16,-1,-1", "pen.csv", fps=2)
    assert marked_spans(labels.settle().table)["pen"].tolist() == [[0, 8], [8.5, float("inf")]]


def test_ms_tcn_folder_with_numbers_and_two_folds(tmp_path):
    files = {"mapping.txt": "0 background\n1 dig\n", "groundTruth/pen.txt": "\n".join(map(str, ACTIVE))}
    files |= {"splits/train.split1.bundle": "pen.txt\n", "splits/test.split2.bundle": "./data/groundTruth/pen.txt\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, newline="\r\n")
    for given, split in {".": "train", "groundTruth": "train", "splits/test.split2.bundle": "test"}.items():
        assert rows(read_labels(tmp_path / given, LabelOptions(fps=2))) == [["pen", "dig", 2, 6, split]]


AGGREGATED = "Observation id,Source,Time offset (s),Status,Behavior,Subject,Behavior,Behavior type,Start (s),Stop (s)\n"


def aggregated(*events):
    "`Status` and the first `Behavior` are the study's own variables."
    return AGGREGATED + "".join(
        f"{name},player #1:pen.mp4,0,breeding,calm,{subject},dig,STATE,{start},6\n" for name, subject, start in events
    )


def test_boris_observations_and_subjects(read):
    twice = aggregated(("first", "hen", 2), ("second", "hen", 2.2))
    with pytest.raises(InputError, match="several observations.*--rater"):
        read(twice).settle()
    assert rows(read(twice, rater="first")) == DIG
    labels = read(aggregated(("first", "hen", 2), ("second", "cock", 2)))
    assert labels.sheet()["subject"].tolist() == ["hen", "cock"] and not labels.problems


def test_boris_exports_that_leave_things_out(read, tmp_path):
    old = (
        "Observation id,Media file,Total length,Behavior,Behavior type,Start (s),Stop (s)\no,pen.mp4,540,dig,STATE,2,6"
    )
    labels = read(old)
    assert "offset is unknown" in labels.problems[0].message and ".boris" in labels.problems[0].message
    assert rows(labels) == rows(read_labels(tmp_path / "labels.csv", duration_of=lambda video: 540)) == DIG
    with pytest.raises(InputError, match="lasts 540.0 s.*are 360.0 s long"):
        read_labels(tmp_path / "labels.csv", duration_of=lambda video: 360).settle()
    events = "Time,Media file path,Behavior,Status\n2,pen.mp4,dig,START\n6,pen.mp4,dig,STOP\n"
    assert rows(read("Player #1,draft.avi\nTime offset (s),0\n" + events)) == DIG
    assert rows(read(events + "1,b.mp4,dig,START\n3,b.mp4,dig,STOP")) == [*DIG, ["b", "dig", 1, 3, ""]]


def test_boris_project(read):
    def observation(file, times, **more):
        return {
            "type": "MEDIA",
            "file": {"1": [file]},
            "events": [[time, "", "dig", "", "", 0] for time in times],
        } | more

    observations = {"a": observation("D:/pen.mp4", [7, 11], **{"time offset": 5}), "b": observation("later.mp4", [])}
    observations["c"] = {"type": "LIVE", "file": [], "events": [[1, "", "dig", "", ""]]}
    project = {
        "behaviors_conf": {"0": {"code": "dig", "type": "State event with coding map"}},
        "observations": observations,
    }
    labels = read(json.dumps(project), "study.boris")
    assert labels.unlabelled == ["later"] and len(labels.problems) == 2 and rows(labels) == DIG


def eaf(video, **tiers):
    "Each tier is a list of (start, end, text), in seconds. Every annotation has the same id."
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="{n}" TIME_VALUE="{1000 * n}"/>' for n in range(10))
    item = '<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a" TIME_SLOT_REF1="{}" TIME_SLOT_REF2="{}">'
    item += "<ANNOTATION_VALUE>{}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>"
    body = "".join(f'<TIER TIER_ID="{name}">{"".join(item.format(*a) for a in tiers[name])}</TIER>' for name in tiers)
    return f'<D><HEADER><MEDIA_DESCRIPTOR MEDIA_URL="{video}.mp4"/></HEADER><TIME_ORDER>{slots}</TIME_ORDER>{body}</D>'


def test_elan(read, tmp_path):
    assert rows(read(eaf("pen", act=[(2, 6, "dig"), (7, 8, "")]), "pen.eaf", class_from="value")) == DIG
    two = eaf("pen", rater1=[(2, 6, "dig")], rater2=[(3, 6, "dig")])
    with pytest.raises(InputError, match="--rater"):
        read(two, "pen.eaf").settle()
    assert rows(read(two, "pen.eaf", rater="rater1")) == DIG
    for video, tiers in {
        "a": {"dig": [(1, 2, "x")], "run": [(3, 4, "x")]},
        "b": {"dig": []},
        "pen": {"dig": [(2, 6, "x")]},
    }.items():
        read(eaf(video, **tiers), f"{video}.eaf")
    labels = read_labels(tmp_path)
    assert labels.unlabelled == ["b"] and rows(labels) == [["a", "dig", 1, 2, ""], ["a", "run", 3, 4, ""], *DIG]


def test_a_tier_of_marks_holds_whichever_tiers_are_read(read):
    tiers = {"dig": [(2, 6, "")], "notes": [(1, 2, "dark")], "[watched]": [(0, 8, "")]}
    labels = read(eaf("pen", **tiers), "pen.eaf", tiers=("dig",))
    assert rows(labels) == DIG and labels.marks[["label", "start", "end"]].to_numpy().tolist() == [["[watched]", 0, 8]]


def test_via_csv_as_a_spreadsheet_saves_it(read):
    header = ["# CSV_HEADER = metadata_id", "file_list", "temporal_segment_start", "temporal_segment_end", "metadata"]
    table = pd.DataFrame([["1_a", '["pen.mp4"]', 2.0, 6.0, '{"act":"dig"}']], columns=header)
    assert rows(read("# Exported;;;;\n" + table.to_csv(index=False, sep=";", decimal=","))) == DIG


def test_label_studio_annotators(read):
    def annotation(person, start, **more):
        return {"completed_by": person, "result": [{"value": {"start": start, "end": 6, "labels": ["dig"]}}]} | more

    def export(*annotations):
        return json.dumps([{"data": {"video": "/data/upload/1/0a1b2c3d-pen.mp4"}, "annotations": annotations}])

    both = export(annotation(1, 2), annotation(2, 3))
    with pytest.raises(InputError, match="several raters"):
        read(both, "export.json").settle()
    assert rows(read(both, "export.json", rater="1")) == DIG
    assert rows(read(export(annotation(1, 2, ground_truth=True), annotation(2, 3)), "export.json")) == DIG


def test_newer_boris_export_with_two_files_and_an_offset(read):
    header = (
        "Observation id,Source,Time offset (s),Media duration (s),Subject,Behavior,Behavior type,Time,Media file name"
    )
    events = ["hen,dig,START,15,a.mp4", "cock,dig,START,16,a.mp4", "hen,dig,STOP,17,a.mp4", "cock,dig,STOP,72,b.mp4"]
    text = "\n".join(
        [header, *(f"one,player #1:a.mp4;b.mp4;c.mp4,10,60.000;30.000;30.000,{event}" for event in events)]
    )
    labels = read(text)
    assert rows(labels) == [["a", "dig", 5, 7, ""], ["a", "dig", 6, 60, ""], ["b", "dig", 0, 2, ""]]
    assert labels.videos() == ["a", "b", "c"]
    with pytest.raises(InputError, match="row 3: this START of dig has no STOP"):
        read(text.rpartition("\n")[0]).settle()


def test_real_boris_exports(real_data):
    folder = real_data / "tool-exports/boris"
    assert rows(read_labels(folder / "test_export_events_tabular.csv"))[3][:4] == [
        "video_test_25fps_360s",
        "s",
        38.425,
        46.1,
    ]
    aggregated = folder / "test_export_aggregated_events_test_full_1.tsv"
    with pytest.raises(InputError, match="share one clock"):
        read_labels(aggregated).settle()
    labels = read_labels(aggregated, duration_of=lambda name: 179.96 if "180" in name else 359.96)
    assert labels.segments.query("video == 'video_test_25fps_360s'")["start"].iloc[0] == pytest.approx(47.805)
    assert (labels.segments["label"] == "p").sum() == aggregated.read_text().count("POINT")


def test_real_elan_via_and_label_studio(real_data, read):
    folder = real_data / "tool-exports"
    elan = read_labels(folder / "elan/test.eaf", LabelOptions(class_from="tier", tiers=("Person1 (Language)",)))
    assert rows(elan)[0][:4] == ["test", "Person1 (Language)", 1.04, 2.33]
    assert rows(read_labels(folder / "via"))[0][:4] == ["01NVb-003-064-2 echo", "4CV", 260.05269, 263.33394]
    payload = json.loads((folder / "label-studio/test_timeline_labels_1.json").read_text())
    export = json.dumps([payload["task"] | {"annotations": [payload["annotation"]]}])
    assert [row[1:4] for row in rows(read(export, "export.json", fps=25))] == [
        ["Car", 0, 0.4],
        ["croquet_ball", 0.16, 0.6],
    ]


NAMED = {
    "table": "label,start,end\ndig,2,6\n",
    "elan": eaf("pen", act=[(2, 6, "dig")]),
    "audacity": "2.000000\t6.000000\tdig\n",
    "boris-export": "Media file,Behavior,Status,Time\npen.mp4,dig,START,2\npen.mp4,dig,STOP,6\n",
    "label-studio": json.dumps(
        {
            "data": {"video": "pen.mp4"},
            "annotations": [{"result": [{"value": {"start": 2, "end": 6, "labels": ["dig"]}}]}],
        }
    ),
    "activitynet": json.dumps({"pen": {"actions": [["dig", 2, 6]]}}),
    "charades": "id,actions,length\npen,dig 2 6,9\n",
}


@pytest.mark.parametrize("name", NAMED)
def test_a_named_format_is_read_whatever_the_suffix(read, name):
    with pytest.raises(InputError, match="not a format that tcm reads"):
        read(NAMED[name], "pen.log").settle()
    assert rows(read(NAMED[name], "pen.log", format=name)) == DIG


def test_a_named_format_overrules_a_guess(read):
    names = "background\ndig\nbackground\n"
    with pytest.raises(InputError, match="text with no table"):
        read(names, "pen.txt", fps=1).settle()
    assert rows(read(names, "pen.txt", fps=1, format="frame-names")) == [["pen", "dig", 1, 2, ""]]
    export = (
        "Observation id,Media file,Time offset (s),Behavior,Behavior type,Start (s),Stop (s)\no,pen.mp4,1,dig,STATE,2,6"
    )
    assert rows(read(export)) == [["pen", "dig", 1, 5, ""]] and rows(read(export, format="table")) == DIG


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"table"}))
def test_a_file_of_another_format_is_refused(read, name):
    with pytest.raises(InputError, match=f"labels.csv: (is not|cannot be read as) {FORMATS[name].title}"):
        read("video,label,start,end\npen,dig,2,6\n", fps=2, format=name).settle()


def test_an_unknown_format_is_refused_with_the_names(read):
    with pytest.raises(InputError, match=f"no format named anvil. Choose from {', '.join(FORMATS)}"):
        read("", format="anvil")


def test_the_guide_names_every_format():
    guide = (ROOT / "nbs/guides/files.ipynb").read_text("utf-8")
    assert [name for name in FORMATS if f"`{name}`" not in guide] == []


def test_writing_detections_loads_no_reader():
    light = ["labels.table", "labels.watched", "tool_files", "names", "sheets"]
    program = "import sys\n" + "".join(f"import tcm.io.{name}\n" for name in light) + "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    found = {name.removeprefix("tcm.io.labels.") for name in loaded if name.startswith("tcm.io.labels.")}
    assert found == {"table", "watched", "drafts", "subjects"}
