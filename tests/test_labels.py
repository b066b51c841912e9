"Label sheets as people save them give the same table as a clean one, or a message that names the cause."

import datetime
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from helpers import rows

from tcm.core.errors import InputError
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import COLUMNS, LabelOptions
from tcm.io.labels.validation import check_fit

CLEAN = "video,label,start,end,split\nclip1,café,12.5,75,train\nclip2,walk,1,2.25,test\n"
EXPECTED = [["clip1", "café", 12.5, 75, "train"], ["clip2", "walk", 1, 2.25, "test"]]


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
    "minutes and seconds": "video,type,From (min:sec),To (min:sec),split\n"
    "clip1,café,0:12.5,1:15,train\nclip2,walk,0:01,0:02.25,test",
    "a note over two lines": CLEAN.replace("split", "split,note").replace("train", 'train,"ran, fell,\nand slept"'),
    "START and STOP rows": "video,time,behavior,status,split\nclip1,12.5,café,START,train\nclip2,1,walk,start,test\n"
    "clip2,2.25,walk,stop,test\nclip2,2.25,walk,stop,test\nclip1,75,Café,STOP,train\n",
    "a column of on and off": CLEAN.replace("end,split", "duration,split,light")
    .replace("75,train", "62.5,train,on")
    .replace("2.25,test", "1.25,test,off"),
    "a unit on one column": "video,label,start (ms),end,split\nclip1,café,12500,75000,train\nclip2,walk,1000,2250,test",
    "telling words": CLEAN.replace("video,label,start,end", "Video Session,Behaviour observed,Time in,Time out"),
    "an invisible space": CLEAN.replace("walk", "walk\u200b"),
    "one rater for each video": "rater," + CLEAN.replace("clip1", "r1,clip1").replace("clip2", "r2,clip2"),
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
        read(CLEAN.encode(encoding)).settle()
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
    "video,label,start,end\na,x,0,5,1,5\n": "row 2: it has more cells",
    'video,label,start,end\na,x,0.5,"1,234"\n': "row 2: the end '1,234'",
    "video,label,start_frame,end_frame\na,x,0,50\n": "--fps",
    "video,class,action,start,end\na,x,y,0,1\n": "both class and action",
    "video,label,start,end\nday1/a.mp4,x,0,1\nday2/a.mp4,x,2,3\n": "different folders",
    "video,label,start\na,x,0\n": "no end or duration",
    "a,x,0,1\n": "no header",
    "video,label,start,end\n": "no labels",
    "": "no header",
    "video,what,start,end\na,x,0,1\n": "no label column. Its columns are video, what, start, end. .* --column label=",
    "take,label,start,end\na.mp4,x,0,1\n": "--column video=take",
    'video,label,start,end,note\na,x,1,2,"open\na,x,3,4,ok\n': "row 2: a stray quotation mark",
    'video,label,start,end\na,x,1,2\n",x,3,4\n",x,5,6\n': "row 3: a stray quotation mark",
    'video,label,start,end\na,x,1,2\na,"""",3,4\n': "row 3: a ditto",
    "video;label;start_ms;end_ms\na;x;1.500;2.500\n": "thousands separator",
    "video,label,start (mm.ss),end (mm.ss)\na,x,1.30,1.45\n": "'1.30' is not clearly a time",
    "video,label,start_min,start_sec,end_min,end_sec\na,x,1,30,1,45\n": "both start_min and start_sec",
    "video,time,label,status\na,1,x,START\na,2,x,STOP\na,3,x,START\n": "row 4: this START of x has no STOP",
    "video,time,label,status\na,1,x,START\na,2,x,STOP\na,3,x,STRAT\n": "row 4: it says neither",
    "video,label,start_ms,duration\na,x,1200,50\n": "other's with --unit",
    "video,label,start,end,duration\na,x,1000,3000,2\n": "milliseconds",
    "video,label,label 2,start,end\na,x,y,1,3\n": "label_2 is a second label",
    "video,label,time,over\na,x,1,5\na,x,10,12\n": "--column end=over",
    "video,label,time,key\na,x,1,down\na,x,10,up\n": "--column status=key",
    "video,label,start,end\na,#REF!,1,3\n": "a spreadsheet's error",
    "video,label,start,end\na,x,0:01:120,0:09:00\n": "not clearly a time",
    "session,label,start,end\nmorning,x,1,3\nevening,x,1,3\n": "--column video=session",
    "video,rater,label,start,end\na,r1,x,0,1\na,r2,y,5,6\n": "several raters .r1, r2.*--rater",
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


def test_columns_by_name_and_the_file_as_the_video(read):
    text = "file;verb;noun;from;to;ID;set\na_r1.json;dig;soil;2;6;pen;1\n"
    assert rows(read(text, columns={"video": "ID", "label": "verb"})) == [["pen", "dig", 2, 6, ""]]
    with pytest.raises(InputError, match="no column named verbs"):
        read(text, columns={"label": "verbs"}).settle()
    labels = read("label,start,end\ndig,2,6\n", "pen_labels.csv")
    assert "file's own name" in labels.problems[0].message and rows(labels) == [["pen", "dig", 2, 6, ""]]
    with pytest.raises(InputError, match="--column video=trial"):
        read("trial,label,start,end\n7,dig,2,6\n7,dig,8,9\n", known=["7", "8"]).settle()


def test_options_that_the_refusals_suggest(read):
    dig = [["a", "x", 1, 10, ""]]
    assert rows(read("video,label,time,key\na,x,1,down\na,x,10,up\n", columns={"status": "key"})) == dig
    assert rows(read("video,label,start,end\na,x,1000,10000\n", unit="milliseconds")) == dig
    assert "--unit" in read("video,label,start,end\na,x,25,250\n", fps=25).problems[0].message
    observer = "video,Time_Relative_sf,Duration_sf,Behavior,Event_Type\na,1,9,x,State start\na,20,0,y,State point\n"
    assert rows(read(observer)) == [*dig, ["a", "y", 19.5, 20.5, ""]]


def test_files_that_are_named_for_their_split(read, tmp_path):
    header, *lines = (line.rpartition(",") for line in CLEAN.splitlines())
    for text, _, split in lines:
        read(f"{header[0]}\n{text}", f"study_{split}.csv")
    assert sorted(rows(read_labels(tmp_path))) == EXPECTED


def test_json_rows(read):
    listed = [dict(zip(COLUMNS, row)) for row in EXPECTED]
    assert rows(read(json.dumps(listed), "a.json")) == rows(read(json.dumps({"rows": listed}), "a.json")) == EXPECTED


@pytest.mark.parametrize("length, start", [(None, 5400), (7200, 5400), (300, 90)])
def test_what_excel_makes_of_a_typed_time(tmp_path, length, start):
    book = openpyxl.Workbook()
    book.active.append(COLUMNS[:4])
    book.active.append(["a", "x", datetime.time(1, 30), datetime.time(1, 45)])
    old = book.create_sheet("old")
    old.append(COLUMNS[:4])
    old.append(["a", "y", 1, 2])
    old.sheet_state = "hidden"
    book.save(tmp_path / "labels.xlsx")
    labels = read_labels(tmp_path / "labels.xlsx", duration_of=lambda video: length)
    hidden, hours = (problem.message for problem in labels.problems)
    assert "1:30" in hours and "hidden" in hidden and rows(labels) == [["a", "x", start, start * 7 / 6, ""]]


def test_labels_in_minutes_stop_training(read):
    labels = read("video,label,start,end\na,x,1.5,2\nb,x,9,9.5\nc,x,3,3.5\n")
    check_fit(labels, dict.fromkeys("abc", 600))
    with pytest.raises(InputError, match="minutes"):
        labels.settle()


def test_videos_in_two_splits_are_found_without_a_pass_for_each(read, monkeypatch):
    "Each pass over the table compares a whole column."
    comparisons, compare = [], pd.Series.__eq__
    monkeypatch.setattr(pd.Series, "__eq__", lambda *pair: (comparisons.append(1), compare(*pair))[1])
    text = "".join(f"v{n},x,0,1,train\nv{n},x,2,3,test\n" for n in range(500))
    labels = read("video,label,start,end,split\n" + text)
    assert sum("two splits" in problem.message for problem in labels.problems) == 1000 and len(comparisons) < 100


def test_raters_are_picked_and_never_pooled(read, tmp_path):
    text = "video,coder,label,start,end\na,r1,x,0,1\na,r2,x,0.2,1\nb,r2,x,3,4\n"
    first = read(text, rater="r1")
    assert first.unlabelled == ["b"] and rows(first) == [["a", "x", 0, 1, ""]]
    assert [row[2] for row in rows(read(text, rater=["r1", "r2"]))] == [0, 3]
    for name, start in {"r1": 0, "r2": 0.2}.items():
        (tmp_path / "sheets" / name).mkdir(parents=True)
        (tmp_path / "sheets" / name / "a.csv").write_text(f"label,start,end\nx,{start},1\n")
    with pytest.raises(InputError, match="r1/a.csv, r2/a.csv"):
        read_labels(tmp_path / "sheets").settle()
    assert rows(read_labels(tmp_path / "sheets", LabelOptions(rater="r2"))) == [["a", "x", 0.2, 1, ""]]


def test_detections_in_a_folder_are_not_truth(read, tmp_path):
    assert len(rows(read("video,label,start,end,score\nclip1,café,1,2,0.9\n", "found.csv"))) == 1
    read(CLEAN)
    labels = read_labels(tmp_path)
    assert "detections" in labels.problems[0].message and rows(labels) == EXPECTED


def test_check_lists_every_fault_of_every_file_and_writes_what_it_read(tcm, tmp_path):
    files = {"a.csv": "video,start\n", "b.json": "{", "c.eaf": "<", "d.csv": CLEAN + "x,y,soon,1,val\nx,y,1,2,val,3\n"}
    (folder := tmp_path / "labels").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    found = json.loads(tcm("check", folder, "--json", "--out", tmp_path / "read.csv", fails=True).out)
    places = sorted(Path(problem["where"]).name for problem in found["problems"])
    assert places == ["a.csv", "b.json", "c.eaf", "d.csv row 4", "d.csv row 5"]
    assert (tmp_path / "read.csv").read_text("utf-8") == CLEAN
