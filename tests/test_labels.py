"Label sheets as people save them give the same table as a clean one, or a message that names the cause."

import datetime
import json

import openpyxl
import pytest

from tcm.errors import InputError
from tcm.io.labels.table import COLUMNS, LabelOptions, check_fit
from tcm.io.labels.read import read_labels

CLEAN = "video,label,start,end,split\nclip1,café,12.5,75,train\nclip2,walk,1,2.25,test\n"
EXPECTED = [["clip1", "café", 12.5, 75, "train"], ["clip2", "walk", 1, 2.25, "test"]]


@pytest.fixture
def read(tmp_path):
    def run(content, name="labels.csv", known=(), **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(tmp_path / name, LabelOptions(**options), known)

    return run


def rows(labels):
    return labels.settle().segments[COLUMNS].to_numpy().tolist()


SAME = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "a title and empty rows": "Trial 3, second week\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "extra columns": CLEAN.replace("\n", ",notes\n"),
    "header case and spaces": CLEAN.replace("video,label,start,end", " Video , LABEL,Start Time,End (s)"),
    "synonyms": CLEAN.replace("video,label,start,end,split", "filename,behavior,onset,offset,subset"),
    "more synonyms": CLEAN.replace("video,label,start,end", "video_id,action,start_time,stop"),
    "duration": CLEAN.replace("end", "duration").replace("75", "62.5").replace("2.25", "1.25"),
    "clock times": CLEAN.replace("12.5", "0:12.5").replace("75", "00:01:15.000"),
    "milliseconds": "file,class,start_ms,end_ms,set\nclip1,café,12500,75000,train\nclip2,walk,1000,2250,test\n",
    "frames": "video,label,StartFrame,EndFrame,fps,split\nclip1,café,25,150,2,train\nclip2,walk,4,9,4,test\n",
    "file names": CLEAN.replace("clip1", "clips\\clip1.MP4").replace("clip2", "clips/clip2.npy"),
    "split synonyms": CLEAN.replace("train", "Training").replace("test", " TESTING"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "two files joined": CLEAN.replace("clip2", "video,label,start,end,split\nclip2"),
}


@pytest.mark.parametrize("case", SAME)
def test_same_table(read, case):
    assert rows(read(SAME[case])) == EXPECTED


def test_workbook_with_time_cells(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes, with no table"])
    page = book.create_sheet("labels")
    page.append(["A title"])
    page.append(COLUMNS)
    page.append(["clip1", "café", datetime.time(0, 0, 12, 500_000), datetime.timedelta(seconds=75), "train"])
    page.append(["clip2", "walk", 1, 2.25, "test"])
    book.save(tmp_path / "labels.xlsx")
    assert rows(read_labels(tmp_path / "labels.xlsx")) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings(read, encoding):
    with pytest.raises(InputError, match="UTF-8 encoding.*--encoding"):
        read(CLEAN.encode(encoding))
    assert rows(read(CLEAN.encode(encoding), encoding=encoding)) == EXPECTED


def test_names_stay_text(read):
    text = 'video,label,start,end\n001,1,0,1\n1e3,03,0,1\nNA,NA,0,1\na.b,"cut, then mix",0,1\nv_clip1,nan,0,1\n'
    found = [row[:2] for row in rows(read(text, known=["001", "1", "1e3", "NA", "a.b", "a", "clip1"]))]
    assert found == [["001", "1"], ["1e3", "03"], ["NA", "NA"], ["a.b", "cut, then mix"], ["clip1", "nan"]]


def test_case_and_spaces_make_one_class(read):
    labels = read("video,label,start,end\na,Walk,0,1\na,walk,1,2\na,walk ,2,3\n")
    assert set(labels.segments["label"]) == {"walk"} and "differ only in case" in labels.problems[0].message


def test_broken_rows_are_dropped_by_row_and_never_swapped(read):
    labels = read("video,label,start,end\na,x,0,1\na,x,5,4\n\na,x,2,2\na,x,0,1\nb,x,3,1\n")
    assert sorted(problem.where[-5:] for problem in labels.problems) == ["row 3", "row 5", "row 6", "row 7"]
    assert rows(labels) == [["a", "x", 0, 1, ""]] and labels.videos() == ["a", "b"]


def test_point_events(read):
    text = "video,label,start,end\na,peck,5,5\na,peck,0.1,0.1\n"
    assert [row[2:4] for row in rows(read(text))] == [[4.5, 5.5], [0, 1]]
    assert rows(read("video,behavior,time\na,peck,5\n", point_length=0.5))[0][2:4] == [4.75, 5.25]


REFUSED = {
    "video,label,start,end,split\na,x,0,1,holdout\n": "row 2: the split 'holdout' is unknown",
    "video,label,start,end,split\na,x,0,1,train\na,x,2,3,test\n": "a is in two splits",
    "video,label,start,end,split\na,x,0,1,train\nb,x,2,3,\n": "row 3: this video has no split",
    "video,label,start,end\na,x,0,\n": "row 2: the start or the end is missing",
    "video,label,start,end\na,,0,1\n": "row 2: there are times but no label",
    "video,label,start,end\na,x,0,1\n,x,2,3\n": "row 3: no video is named",
    "video,label,start,end\na,x,0,5,1,5\n": "row 2 has more cells",
    'video,label,start,end\na,x,0.5,"1,234"\n': "row 2: the end '1,234'",
    "video,label,start_frame,end_frame\na,x,0,50\n": "--fps",
    "video,class,action,start,end\na,x,y,0,1\n": "both class and action",
    "video,label,start,end\nday1/a.mp4,x,0,1\nday2/a.mp4,x,2,3\n": "different folders",
    "video,label,start\na,x,0\n": "no end or duration",
    "a,x,0,1\n": "no header",
    "video,label,start,end\n": "no labels",
    "": "no header",
}


@pytest.mark.parametrize("text", REFUSED)
def test_refused(read, text):
    with pytest.raises(InputError, match=REFUSED[text]):
        read(text).settle()


def test_withheld_annotations_are_not_background(read):
    database = {"a": {"subset": "training", "annotations": [{"label": "x", "segment": [0, 1]}]}}
    database |= {"empty": {"subset": "training", "annotations": []}, "secret": {"subset": "testing", "annotations": []}}
    labels = read(json.dumps({"database": database}), "labels.json")
    assert labels.videos() == ["a", "empty"] and labels.unlabelled == ["secret"]


@pytest.mark.parametrize("scale, stops", [(1, False), (0.97, False), (0.5, True), (25, True)])
def test_a_wrong_rate_stops_but_a_small_overshoot_does_not(read, scale, stops):
    labels = read("video,label,start,end\na,x,0,30\nb,x,0,50\nc,x,0,90\n")
    check_fit(labels, {"a": 30 * scale, "b": 50 * scale, "c": 90 * scale})
    assert any(problem.fatal and "rate or the unit" in problem.message for problem in labels.problems) == stops
    assert sum("clipped" in problem.message for problem in labels.problems) == 3 * (scale < 1)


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
        read(text.rpartition("\n")[0])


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
        read_labels(aggregated)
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
