"The fast metrics against plain loops, and against reference scores."

import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcm.inference.decode import soft_nms
from tcm.io.detections import DETECTION_COLUMNS
from tcm.metrics.segments import segment_ap

rows = st.builds(
    lambda video, label, start, length, score: (video, label, start / 2, (start + length) / 2, score / 1000),
    st.sampled_from("ab"),
    st.sampled_from("xy"),
    st.integers(0, 12),
    st.integers(1, 8),
    st.integers(1, 1000),
)


def iou(first, second):
    shared = max(0, min(first[3], second[3]) - max(first[2], second[2]))
    return shared / (first[3] - first[2] + second[3] - second[2] - shared)


def plain_ap(truth, found, threshold):
    free, hits = sorted(truth, key=lambda row: row[2]), []
    for row in sorted(found, key=lambda row: -row[4]):
        near = [true for true in free if true[0] == row[0] and iou(true, row) >= threshold]
        hits.append(bool(near))
        if near:
            free.remove(max(near, key=lambda true: iou(true, row)))
    precision = [sum(hits[: n + 1]) / (n + 1) for n in range(len(hits))]
    return 100 * sum(max(precision[n:]) for n, hit in enumerate(hits) if hit) / len(truth)


@given(st.lists(rows, min_size=1, max_size=12), st.lists(rows, max_size=25))
def test_segment_ap_is_the_plain_loop(truth, found):
    ap = segment_ap(
        pd.DataFrame(truth, columns=DETECTION_COLUMNS), pd.DataFrame(found, columns=DETECTION_COLUMNS), [0.3, 0.5, 1]
    )
    for (label, threshold), value in ap.stack().items():
        own = ([row for row in table if row[1] == label] for table in (truth, found))
        assert value == pytest.approx(plain_ap(*own, threshold))


@given(st.lists(rows, min_size=1, max_size=20))
def test_soft_nms_is_the_plain_loop(found):
    left, expected = [list(row) for row in found], []
    while left:
        left.remove(best := max(left, key=lambda row: row[4]))
        expected.append(best[4])
        for row in left:
            row[4] *= math.exp(-(iou(best, row) ** 2) / 0.4)
    values = np.array([row[2:] for row in found])
    assert soft_nms(values[:, :2], values[:, 2], 0.4, len(found))[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    "protocol, expected",
    [
        ("thumos14", [13.7257, 11.3937, 8.9491, 6.6091, 4.2989]),
        ("segments", [13.7277, 11.3955, 8.9507, 6.6107, 4.3001]),
    ],
)
def test_reference_scores_of_scnn(tcm, real_data, protocol, expected):
    files = (real_data / "annotations/thumos14/thumos14.json", real_data / "scores/scnn_thumos14.json")
    result = json.loads(tcm("evaluate", *files, "--protocol", protocol, "--json").out)
    assert list(result["map_by_tiou"].values()) == pytest.approx(expected, abs=0.0001) and result["videos"] == 212


def test_segmentation_scores_of_ed_tcn(tcm, real_data, tmp_path):
    "Its own scorer gives these, with class 0 as background."
    steps, tables = pd.read_csv(real_data / "scores/edtcn_50salads.csv", dtype={"video": str}), {}
    for side in ("truth", "found"):
        rows = steps.assign(label=steps[side], start=steps["step"] / 3, end=(steps["step"] + 1) / 3, split="test")
        tables[side] = rows.query("label > 0")[["video", "label", "start", "end", "split"]]
    lengths = steps.groupby("video", as_index=False).agg(end=("step", lambda own: len(own) / 3))
    pd.concat([tables["truth"], lengths.assign(label="[watched]", start=0)]).to_csv(tmp_path / "truth.csv", index=False)
    tables["found"].assign(score=1).to_csv(tmp_path / "found.csv", index=False)
    printed = tcm("evaluate", tmp_path / "truth.csv", tmp_path / "found.csv", "--protocol", "segmentation", "--json")
    scores = [json.loads(printed.out)[name] for name in ("f1@10", "f1@25", "f1@50", "edit", "accuracy")]
    assert scores == pytest.approx([76.4, 73.9, 65.0, 69.0, 74.6], abs=0.05)
