"Readers name what they leave out, refuse what they do not know, and count a video's own frames."

import json

import numpy as np
import pytest
from helpers import rows

from tcm.core.errors import InputError
from tcm.frontends.extract import extract
from tcm.io.clips import read_clips
from tcm.io.labels.read import read_labels
from tcm.io.labels.table import LabelOptions
from tcm.io.labels.watched import marked_spans
from tcm.io.video import write_video

DIG = [["pen", "dig", 2, 6, ""]]


def said(labels):
    return " ".join(problem.message for problem in labels.problems)


NOTE = {"start": 10, "end": 25, "tag": "blurred"}
UNKNOWN = {
    "tags.xml": '<?xml version="1.0"?>\n<annotations><tag label="dig"/></annotations>',
    "other.eaf": "<annotation><body/></annotation>",
    "archive.opf": b"PK\x03\x04\x14\x00\xff",
    "matlab.csv": b"MATLAB 5.0 MAT-file\x00\x01IM\x0e\xff",
    "subtitles.ass": "Format: Layer, Start, End, Name, Text\nDialogue: 0,0:00:02.00,0:00:06.00,hen,dig\n",
    "subtitles.txt": "1\n00:00:02,000 --> 00:00:06,000\ndig\n",
    "matrix.txt": "0 0 1\n" * 9,
    "scores.txt": "0.0\n" * 9 + "0.9\n",
    "notes.json": json.dumps({"labels": {"0": {"dig": [{"start": 20, "end": 59}]}}, "annotations": [NOTE]}),
    "only_notes.json": json.dumps({"labels": {}, "annotations": [NOTE]}),
    "objects.json": json.dumps([{"label": {"id": 1}, "start": 2, "end": 6}]),
    "boxes.json": json.dumps({"images": [{"id": 1, "file": "a"}], "annotations": [{"id": 1, "area": 4}]}),
    "numbers.json": "[0, 0, 1]",
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_formats_are_refused_as_such(read, name):
    with pytest.raises(InputError, match="not a format that tcm reads. Export") as error:
        read(UNKNOWN[name], name, fps=10).settle()
    assert "--" not in str(error.value).partition(name)[2]


TASK = {
    "data": {"video": "pen.mp4", "fps": "48/2"},
    "annotations": [{"result": [{"value": {"ranges": [{"start": 49, "end": 144}], "timelinelabels": ["dig"]}}]}],
}
READ = {
    "pen.txt": "2.000000\t6.000000\tdig\n\\\t100.000000\t200.000000\n",
    "trial.csv": "Video file,C:\\videos\\pen.mp4\n\nBehavior,Start,End\n,ms,[ms]\ndig,2000,6000\n",
    "pen_No focal subject.tsv": "time\tdig\n0\t0\n2\t1\n4\t1\n6\t0\n",
    "units.json": json.dumps({"video": "pen", "units": "ms", "rows": [{"label": "dig", "start": 2000, "end": 6000}]}),
    "export.json": json.dumps([TASK]),
    "fenced.csv": "```csv\nvideo,label,start,end\npen,dig,2,6\n```\n",
    "markdown.txt": "| video | label | start | end |\n|---|:---|---|---|\n| pen | dig | 2 | 6 |\n",
    "pen.Table.1.selections.txt": "Begin Time (s)\tEnd Time (s)\tAnnotation\n2\t6\tdig\n",
}


@pytest.mark.parametrize("name", READ)
def test_what_other_tools_export(read, name):
    labels = read(READ[name], name)
    assert rows(labels) == DIG and labels.videos() == ["pen"]


def test_a_column_of_one_observation_may_name_the_video(read):
    text = "Observation,Behavior,Start,End\npen,dig,2,6\n"
    with pytest.raises(InputError, match="--column video=Observation"):
        read(text, "events.csv").settle()
    assert rows(read(text, "pen.csv")) == DIG


def test_unused_columns_are_named(read):
    assert said(read("video,label,start,end,paw,blank\npen,dig,2,6,left,\n")) == "these columns are not used: paw."
    assert said(read("video,label,start,end,score,sha256\npen,dig,2,6,0.5,ab\n")) == ""
    export = "Observation id,Source,Time offset (s),FPS,Behavior,Modifier #1,Behavior type,Start (s),Stop (s)\n"
    assert said(read(export + "o,player #1:pen.mp4,0,25,dig,fast,STATE,2,6")).endswith("not used: Modifier #1.")
    codes = read("video,paw,gaze,start,end\npen,dig,,2,6\npen,,up,7,8\n", columns={"label": "paw"})
    assert "gaze" in said(codes) and "no label" in said(codes) and rows(codes) == DIG


def test_counts_hide_no_class(read):
    text = "time,dig,peck\n0,0,0\n2,1,3\n4,1,2\n6,0,0\n"
    labels = read(text, "pen.csv")
    assert "not used: peck" in said(labels) and rows(labels) == DIG
    assert rows(read(text, "pen.csv", columns={"label": "dig,peck"})) == [*DIG, ["pen", "peck", 2, 6, ""]]


def test_unused_files_are_named(tmp_path):
    files = dict.fromkeys(["a.xml", "b.mat", "pen.mp4", "pen.npy", "pen.pfsx", "README.md"], "")
    files |= {
        "pen.json": '{"rate": 5}',
        "videos_test.txt": "pen 3 4\n",
        "labels.csv": "video,label,start,end\npen,dig,2,6",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    labels = read_labels(tmp_path)
    assert [problem.message.rpartition(": ")[2] for problem in labels.problems] == ["videos_test.txt.", "a.xml, b.mat."]
    assert rows(labels) == DIG


@pytest.mark.parametrize("header, on, off", [("dig", 1, 0), ("behavior", "dig", "")])
def test_time_with_no_rows_is_unlabelled(read, header, on, off):
    times = [*np.arange(10, 15, 0.5), *np.arange(20, 22, 0.5)]
    labels = read(f"time,{header}\n" + "".join(f"{time},{on if 12 <= time < 14 else off}\n" for time in times))
    assert marked_spans(labels.table)["labels"].tolist() == [[10, 15], [20, np.inf]]
    assert labels.covered == {"labels": 22} and rows(labels) == [["labels", "dig", 12, 14, ""]]


def test_a_list_of_only_the_active_frames_skips_nothing(read):
    labels = read("frame,label\n" + "".join(f"{n},dig\n" for n in range(20, 60)) + "90,run\n", "pen.csv", fps=10)
    assert labels.marks.empty and rows(labels)[:1] == DIG


def test_a_background_column_can_be_left_out(read):
    text = "time,background,dig\n0,1,0\n2,0,1\n4,0,1\n6,1,0\n"
    assert "rename that column [ignore]" in said(read(text, "pen.csv"))
    labels = read(text.replace("background", "[ignore]"), "pen.csv")
    assert marked_spans(labels.table)["pen"][0].tolist() == [2, 6]


# Ten frames a second for ten seconds, less those from 0.5 to 1.5 s. Frames 10 to 49 are shown from 2 to 6 s.
DROPPED = np.delete(np.arange(101), range(5, 15)) / 10
STEADY = np.arange(101) / 10


def flags(count, first, last, every=1):
    return "frame,dig\n" + "".join(f"{n},{int(first <= n < last)}\n" for n in range(0, count, every))


def timed(times, start, end):
    return "time,dig\n" + "".join(f"{time},{int(start <= time < end)}\n" for time in times)


FRAMES = {
    "a row for each frame": (flags(90, 10, 50), 10, DROPPED, "own times"),
    "a row for every fifth": (flags(90, 10, 50, every=5), 10, DROPPED, "own times"),
    "a name a line": ("background\n" * 10 + "dig\n" * 40 + "background\n" * 40, 10, DROPPED, "own times"),
    "segments": ("label,start_frame,end_frame\ndig,10,50\n", 10, DROPPED, "own times"),
    "seconds that count frames": (timed(np.arange(90) / 10, 1, 5), 10, DROPPED, "own times"),
    "true seconds": (timed(DROPPED[:-1], 2, 6), 10, DROPPED, ""),
    "a wrong rate": (flags(100, 20, 60), 12, STEADY, "own times"),
    "kept by the clock": (flags(100, 20, 60), 10, DROPPED, ""),
    "kept at a lower rate": (flags(20, 4, 12), 2, STEADY, ""),
    "too few rows": (flags(95, 20, 60), 10, STEADY, "neither its frames nor its length"),
    "segments at another rate": ("label,start_frame,end_frame\ndig,4,12\n", 2, STEADY, "not its rate"),
}


@pytest.mark.parametrize("case", FRAMES)
def test_frames_are_held_against_the_video(tmp_path, case):
    text, fps, times, says = FRAMES[case]
    (path := tmp_path / "pen.csv").write_text(text)
    labels = read_labels(path, LabelOptions(fps=fps), frame_times_of={"pen": times}.get)
    about_video = [problem.message for problem in labels.problems if problem.where.startswith("pen")]
    assert [says in message for message in about_video] == ([True] if says else [])
    assert rows(labels) == DIG


@pytest.mark.parametrize("text", ["label,start,end\ndig,2,6\n", "time,dig\n0,0\n2,1\n4,1\n6,0\n"])
def test_no_video_is_decoded_for_labels_in_seconds(tmp_path, text):
    (path := tmp_path / "pen.csv").write_text(text)
    assert rows(read_labels(path, LabelOptions(fps=10), frame_times_of=pytest.fail)) == DIG


def test_a_column_of_bad_times_makes_few_messages(read):
    labels = read("video,label,start,end\n" + "".join(f"pen,dig,day {n},6\n" for n in range(50)))
    assert len({problem.where for problem in labels.problems}) == 50
    assert len({problem.message for problem in labels.problems}) == 4


STATES = {
    "changes": "time,behavior\n0,rest\n2.1,dig\n6.3,rest\n17,climb\n",
    "closed": "time,code,class\n2,dig,1\n6,rest,1\n19,END,0\n",
    "key frames": "frame,label\n0,rest\n8,dig\n18,rest\n26,climb\n36,rest\n",
    "samples": "time,behavior\n" + "".join(f"{5 * n},{'dig' if 2 < n < 6 else 'rest'}\n" for n in range(12)),
    "pairs": "time,behavior\n2,dig\n6,dig\n17,climb\n19,climb\n44,dig\n45,dig\n",
}


@pytest.mark.parametrize("case", STATES)
def test_states_are_not_taken_for_points(read, case):
    with pytest.raises(InputError, match="last until the next row.*--point-length"):
        read(STATES[case], fps=10).settle()
    assert len(rows(read(STATES[case], fps=10, point_length=1))) == STATES[case].count("\n") - 1


MISLEADING = {
    "row 3: its present column": "video,label,start,end,present\npen,dig,2,6,True\npen,dig,6,9,False\n",
    "row 2: its exclude column": "video,label,start,end,exclude\npen,dig,2,6,1\npen,dig,7,9,0\n",
    "--unit frames": "start,end,type\n1,50,other\n51,150,dig\n151,500,other\n",
    "every class at every frame": "frame,behavior,value\n0,dig,1\n0,run,0\n1,dig,1\n1,run,0\n",
    "not evenly spaced": "time,dig\n0,0\n3,1\n6.5,0\n10,1\n16,0\n",
}


@pytest.mark.parametrize("says", MISLEADING)
def test_rows_that_would_be_misread_are_refused(read, says):
    with pytest.raises(InputError, match=says):
        read(MISLEADING[says], fps=10).settle()


def test_a_remark_is_no_video(read):
    labels = read("video,label,start,end\npen,dig,2,6\nquiet\nquiet pen,\nSaved on Monday\n")
    assert labels.videos() == ["pen", "quiet", "quiet pen"]
    assert [problem.where[-5:] for problem in labels.problems] == ["row 5"]


def test_a_binary_table_may_be_named_for_its_subject(read):
    text = "time\tdig\n0\t0\n2\t1\n4\t1\n6\t0\n"
    labels = read(text, "pen_hen_1.tsv", known=["pen"])
    assert rows(labels) == DIG and labels.segments["subject"].tolist() == ["hen_1"]
    assert read(text, "pen_2.tsv", known=["pen"]).videos() == ["pen_2"]


def test_classes_of_frames_may_be_numbers(read):
    labels = read("frame,label\n" + "".join(f"{n},{code}\n" for n, code in enumerate([0, 0, 0, 2, 1, -1])), fps=1)
    assert "0 is learned as a class" in said(labels) and "unlabelled frames" in said(labels)
    assert [row[1:4] for row in rows(labels)] == [["0", 0, 3], ["2", 3, 4], ["1", 4, 5]]
    assert labels.marks[["start", "end"]].to_numpy().tolist() == [[5, 6]]


def test_only_times_that_say_something_new_are_named(read):
    header = "video,label,start,end,start_frame,duration\n"
    assert said(read(header + "pen,dig,2,6,50,4\n")) == ""
    assert said(read(header + "pen,dig,2,6,50,9\n")) == "these columns are not used: duration."


def test_recordings_that_are_passed_over_are_named(tmp_path, caplog):
    write_video(tmp_path / "dig/a.mp4", np.zeros((4, 16, 16, 3), np.uint8))
    (tmp_path / "dig/b.h264").write_bytes(b"\0\0\0\1")
    np.save(tmp_path / "dig/a.npy", np.zeros(3))
    assert read_clips(tmp_path)["video"].tolist() == ["a"]
    (tmp_path / "dig/a.mp4").unlink()
    with pytest.raises(InputError, match="no videos"):
        extract(tmp_path, tmp_path / "features")
    assert caplog.text.count("b.h264: not a format") == 2 and "a.npy" not in caplog.text
