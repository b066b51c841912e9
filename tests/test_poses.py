"Pose files as trackers write them, and the same animals filmed in another way. All tracks are generated."

import json
import logging
import os
import pickle
from dataclasses import asdict

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_DETECTOR

from tcm.core.errors import InputError
from tcm.frontends.scalers import scaler_from_config
from tcm.frontends.skeleton import find_skeleton
from tcm.io.dataset import check
from tcm.io.feature_files import FeatureSet, fixed_rate
from tcm.io.inputs import Reading, find_inputs
from tcm.train.detector import detector_learner, train_detector

SCORER, ANIMALS, POINTS = "DLC_resnet50_pensJan1shuffle1_1000", ["hen", "cock"], ["beak", "back", "tail"]
STARTS = np.arange(4, 56, 9)


def generated_tracks(seed, rate=5):
    "`(frames, animals, points, 3)` for a minute. Both animals circle, and dash for 3 s from each of `STARTS + seed`."
    time = (np.arange(60 * rate) + 0.5) / rate
    dashed = (time[:, None] - STARTS - seed).clip(0, 3).sum(axis=1)
    angle = (seed + 0.1 * time + 0.6 * dashed)[:, None, None] + np.array([[0], [2]]) - [0, 0.2, 0.4]
    radius = np.array([[200], [150]])
    return np.stack([400 + radius * np.cos(angle), 300 + radius * np.sin(angle), 0.8 + 0.1 * np.sin(angle)], axis=-1)


def as_deeplabcut(tracks, points=POINTS):
    levels = [[SCORER], ANIMALS, points, ["x", "y", "likelihood"]]
    columns = pd.MultiIndex.from_product(levels, names=["scorer", "individuals", "bodyparts", "coords"])
    return pd.DataFrame(
        tracks[:, :, [POINTS.index(point) for point in points]].reshape(len(tracks), -1), columns=columns
    )


def write_pandas_table(path, tracks, names=None):
    frame = as_deeplabcut(tracks)
    rows = np.zeros(len(frame), [("index", "i8"), ("values_block_0", "f8", frame.shape[1])])
    rows["index"], rows["values_block_0"] = frame.index, frame
    with h5py.File(path, "w") as file:
        file["df_with_missing/table"] = rows
        file["df_with_missing"].attrs.update(
            pandas_type=b"frame_table", values_cols=np.bytes_(pickle.dumps(["values_block_0"], 0))
        )
        file["df_with_missing/table"].attrs["values_block_0_kind"] = np.bytes_(
            pickle.dumps(names or list(frame.columns), 0)
        )


def write_pandas_fixed(path, tracks):
    frame = as_deeplabcut(tracks)
    with h5py.File(path, "w") as file:
        group = file.create_group("tracks")
        group.attrs.update(pandas_type=b"frame", nblocks=1, block0_items_nlevels=4)
        group["axis1"], group["block0_values"] = frame.index.to_numpy(), frame.to_numpy()
        for n, (level, codes) in enumerate(zip(frame.columns.levels, frame.columns.codes)):
            group[f"block0_items_level{n}"], group[f"block0_items_label{n}"] = np.array(level.tolist(), "S"), codes


def write_sleap(path, tracks, frames_first=False):
    with h5py.File(path, "w") as file:
        file["tracks"] = tracks[..., :2] if frames_first else tracks[..., :2].transpose(1, 3, 2, 0)
        file["point_scores"] = tracks[..., 2] if frames_first else tracks[..., 2].transpose(1, 2, 0)
        file["node_names"], file["track_names"] = np.array(POINTS, "S"), np.array(["track_0", "track_1"], "S")
        for name, count in {"tracks": 4, "point_scores": 3}.items() if frames_first else ():
            file[name].attrs["dims"] = json.dumps(["frame", "track", "node", "xy"][:count])


def write_sleap_csv(path, tracks):
    rows = pd.DataFrame(
        tracks.reshape(2 * len(tracks), -1), columns=[f"{p}.{a}" for p in POINTS for a in ("x", "y", "score")]
    )
    first = pd.DataFrame({"track": ANIMALS * len(tracks), "frame_idx": rows.index // 2, "instance.score": 0.9})
    first.join(rows).sample(frac=1, random_state=0).to_csv(path, index=False)


def write_sleap_slots(path, tracks, names=ANIMALS):
    "Each frame's animals side by side, in any order."
    rows = []
    for frame, animals in enumerate(tracks):
        row = {"frame_idx": frame}
        for slot, animal in enumerate(np.random.default_rng(frame).permutation(2)):
            row |= {f"inst{slot}.track": names[animal], f"inst{slot}.track_score": None, f"inst{slot}.score": 0.7}
            row |= zip((f"inst{slot}.{p}.{a}" for p in POINTS for a in ("x", "y", "score")), animals[animal].flat)
        rows.append(row)
    pd.DataFrame(rows).to_csv(path, index=False)


WRITERS = {
    "pen.csv": write_sleap_slots,
    "pen_DLC_3D.h5": write_pandas_table,
    f"pen{SCORER}.csv": lambda path, tracks: as_deeplabcut(tracks).to_csv(path),
    f"pen{SCORER}_el_filtered.csv": lambda path, tracks: as_deeplabcut(tracks, POINTS[::-1]).to_csv(
        path, sep=";", decimal=","
    ),
    f"pen{SCORER}.h5": write_pandas_table,
    f"pen{SCORER}_el.h5": write_pandas_fixed,
    "labels.v001.000_pen.analysis.h5": write_sleap,
    "pen.analysis.h5": lambda path, tracks: write_sleap(path, tracks, frames_first=True),
    "pen.analysis.csv": write_sleap_csv,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_same_tracks(tmp_path, name):
    tracks, columns = (
        generated_tracks(0),
        [f"{a}/{p}/{axis}" for a in ANIMALS for p in POINTS for axis in ("x", "y", "confidence")],
    )
    tracks[7, 1, 0] = 0
    WRITERS[name](tmp_path / name, tracks)
    tracks[7, 1, 0, :2] = np.nan
    read = FeatureSet.open(tmp_path, rate=5, columns=columns)
    np.testing.assert_allclose(read["pen"].values, tracks.reshape(300, -1), rtol=1e-6)
    for video in ("pen.mp4", name, name.rpartition(".")[0]):
        assert (
            check(pd.DataFrame({"video": [video], "label": "dash", "start": 4, "end": 7}), tmp_path, 5)["seconds"] == 60
        )


def test_a_corrected_row_wins_and_other_columns_are_named(tmp_path):
    rows = ["hen,0,0.7,1,2,dig", "hen,1,,55,66,", "hen,1,0.7,3,4,", "hen,2,0.7,5,6,", "hen,2,,77,88,"]
    (tmp_path / "pen.csv").write_text("\n".join(["track,frame_idx,instance.score,beak.x,beak.y,doing", *rows]))
    read = FeatureSet.open(tmp_path, rate=5)
    assert read["pen"].values.tolist() == [[1, 2], [55, 66], [77, 88]]
    assert "doing is no position" in read.notes()[-1].message


def test_animals_that_were_never_tracked_are_refused(tmp_path):
    tracks = generated_tracks(0)
    write_sleap_slots(tmp_path / "pen.csv", tracks, names=[None, None])
    tracks[100:] = tracks[100:, ::-1].copy()
    write_sleap(tmp_path / "pen.h5", tracks, frames_first=True)
    with h5py.File(tmp_path / "pen.h5", "a") as file:
        file["tracking_scores"] = np.zeros((300, 2))
    for name in ("pen.csv", "pen.h5"):
        with pytest.raises(InputError, match="Run SLEAP's tracker"):
            FeatureSet.open(tmp_path / name, rate=5)
    with h5py.File(tmp_path / "pen.h5", "a") as file:
        file["tracking_scores"][1:] = 0.9  # a tracker, too, may mistake one animal for another
    assert FeatureSet.open(tmp_path / "pen.h5", rate=5).durations() == {"pen": 60}


@pytest.mark.parametrize("shape, kind", [((1, 300, 17, 2), float), ((300, 24, 32, 3), np.uint8), ((300, 8, 4), float)])
def test_arrays_of_other_layouts_are_refused(tmp_path, shape, kind):
    np.save(tmp_path / "pen.npy", np.full(shape, 9, kind))
    with pytest.raises(InputError, match="not a format that tcm reads"):
        FeatureSet.open(tmp_path, rate=5)


def test_code_in_the_column_names_is_never_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_pandas_table(tmp_path / "pen.h5", generated_tracks(0), names=[Planted()])
    with pytest.raises(InputError, match="do not run code"):
        FeatureSet.open(tmp_path, rate=5)
    assert not (tmp_path / "ran").exists()


def test_a_deeplabcut_folder(tmp_path):
    for name in (
        f"pen{SCORER}.csv",
        f"pen{SCORER}.h5",
        f"pen{SCORER}_filtered.csv",
        f"yard{SCORER}.csv",
        f"yard{SCORER}0.csv",
    ):
        WRITERS[f"pen{SCORER}{name[-4:] if name.endswith('csv') else '.h5'}"](tmp_path / name, generated_tracks(0))
    found = {name: source.path.name for name, source in find_inputs(tmp_path).items()}
    assert found.pop("pen") == f"pen{SCORER}_filtered.csv" and sorted(found) == [f"yard{SCORER}", f"yard{SCORER}0"]


def test_a_wild_frame_number_is_refused_before_memory_is_spent(tmp_path):
    as_deeplabcut(generated_tracks(0)).rename(index={299: 40_000_000}).to_csv(tmp_path / "pen.csv")
    with pytest.raises(InputError, match="values in a pose file"):
        FeatureSet.open(tmp_path, rate=5)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    rows = [(f"pen{seed}", "dash", start + seed, start + seed + 3, "train") for seed in range(3) for start in STARTS]
    inputs = {f"pen{seed}": as_deeplabcut(generated_tracks(seed)) for seed in range(3)}
    labels = pd.DataFrame(rows, columns=["video", "label", "start", "end", "split"])
    return train_detector(inputs, labels, tmp_path_factory.mktemp("run"), rate=5, epochs=2, **SMALL_DETECTOR)


CHANGES = {
    "none": (5, lambda tracks: as_deeplabcut(tracks)),
    "five times the rate": (25, lambda tracks: as_deeplabcut(tracks)),
    "half the resolution": (5, lambda tracks: as_deeplabcut(tracks * [0.5, 0.5, 1])),
    "another order": (5, lambda tracks: as_deeplabcut(tracks, POINTS[::-1])),
    "no confidences": (5, lambda tracks: as_deeplabcut(tracks).drop(columns="likelihood", level="coords")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_same_animals_give_the_same_bouts(detector, change):
    rate, write = CHANGES[change]
    found = detector.detect(write(generated_tracks(1.4, rate)), rate=rate)
    np.testing.assert_allclose(found[["start", "end"]], STARTS[:, None] + [1.4, 4.4], atol=0.6)


def test_points_that_the_spline_filter_filled_are_kept(detector):
    tracks = generated_tracks(0)
    tracks[10:14, 0, 0, 2] = 0.01
    tracks[20, 0, 0, 2] = 0.0101

    def lost_frames(skeleton):
        values = FeatureSet(find_inputs({"pen": as_deeplabcut(tracks)}), fixed_rate(5))["pen"].values
        return np.flatnonzero(np.isnan(skeleton.positions(values)).any(axis=(1, 2, 3))).tolist()

    config = json.loads(json.dumps(asdict(detector.framing.scaler)))
    assert lost_frames(scaler_from_config(config).skeleton) == [20]
    del config["skeleton"]["lost_below"]  # as format version 2 stored it
    assert lost_frames(scaler_from_config(config).skeleton) == [10, 11, 12, 13, 20]
    tracks[20:23, 0, 0, 2] = [0.02, 0.05, 0.08]  # rounded likelihoods
    assert lost_frames(detector.framing.scaler.skeleton) == [10, 11, 12, 13, 20, 21, 22]


def test_a_file_that_lacks_a_point(detector):
    with pytest.raises(InputError, match="lacks the point back"):
        detector.detect(as_deeplabcut(generated_tracks(0), ["beak", "tail"]), rate=5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 3), (3, 3)])
def test_any_count_of_animals_and_points_with_some_never_seen(tmp_path, shape):
    tracks = np.concatenate([generated_tracks(0), generated_tracks(1)], axis=1)[:, : shape[0], : shape[1]]
    names = [[SCORER], [f"a{n}" for n in range(shape[0])], POINTS[: shape[1]], ["x", "y", "likelihood"]]
    frame = pd.DataFrame(tracks.reshape(300, -1), columns=pd.MultiIndex.from_product(names))
    frame[[(SCORER, "single", "feeder", axis) for axis in ("x", "y", "likelihood")]] = [9.0, 9.0, 1.0]
    labels = pd.DataFrame({"video": "pen", "label": "dash", "start": STARTS, "end": STARTS + 3})
    detector = train_detector({"pen": frame}, labels, tmp_path, rate=5, epochs=1, updates_per_epoch=2, **SMALL_DETECTOR)
    assert np.shape(detector.framing.scaler.skeleton.points)[:2] == shape
    for lost in (3, 3 * shape[1], frame.shape[1]):
        frame.iloc[:, :lost] = np.nan
        scored = np.isfinite(detector.frame_scores(frame, rate=5)["video"])
        assert (scored == (lost < 3 * shape[1])).all(axis=None)  # time in which a whole animal is lost is missing


def joints(count=6):
    "`(frames, points, 3)` in metres: a wandering hand, whose points keep their places on it."
    random = np.random.default_rng(0)
    centre = np.sin(random.normal(size=(1500, 1, 3)).cumsum(axis=0) / 15)
    return random.normal(centre + random.uniform(-0.1, 0.1, (count, 3)), 0.005)


def noise(*shape):
    return np.random.default_rng(1).uniform(0.2, 1, (1500, *shape))


def skeleton_of(inputs, third=None):
    read = FeatureSet(find_inputs(inputs), fixed_rate(5), time_axis=0)
    return find_skeleton(read.columns, [own.values for own in read.values()], third)


ARRAYS = {  # The values, the points' shape, and whether they have confidences
    "2-D": (joints()[..., :2], (1, 6, 2), False),
    "3-D": (joints(), (1, 6, 3), False),
    "3-D, in front of the camera": (joints() / 5 + [0, 2, 0.4], (1, 6, 3), False),
    "pixels and a confidence": (np.dstack([200 + 100 * joints()[..., :2], noise(6)]), (1, 6, 2), True),
    "3-D and a confidence": (np.dstack([joints(), noise(6)]), (1, 6, 3), True),
    "3-D and an unused visibility": (np.dstack([joints(), 0 * noise(6)]), (1, 6, 3), False),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_points_are_read_alike_by_shape_and_as_plain_columns(name):
    values, shape, has_confidences = ARRAYS[name]
    channels = np.arange(values[0].size).reshape(1, 6, -1)
    for given in (np.random.default_rng(0).permutation(values), values.reshape(1500, -1)):
        skeleton = skeleton_of({"hand": given})
        assert skeleton.points == channels[..., : shape[2]].tolist() and not skeleton.others
        assert bool(skeleton.confidences) == has_confidences
    assert np.shape(skeleton_of({"hand": values.reshape(1500, 2, 3, -1)}).points) == (2, 3, shape[2])


@pytest.mark.parametrize("before, after", [(0, 0), (1, 0), (2, 40)])
@pytest.mark.parametrize("between", [0, 4])
def test_other_columns_are_kept_beside_plain_points(before, between, after):
    drifting = (noise(6 * between + before + after) - 0.6).cumsum(axis=0) / 10
    first, middle, last = np.split(drifting, [before, before + 6 * between], axis=1)
    values = np.hstack([first, np.dstack([joints(), middle.reshape(1500, 6, between)]).reshape(1500, -1), last])
    skeleton = skeleton_of({"hand": values})
    np.testing.assert_allclose(skeleton.positions(values)[:, 0], joints(), atol=1e-6)
    assert len(skeleton.others) == drifting.shape[1]


@pytest.mark.parametrize("header", ["j{n}_{axis}", "j{n}.{axis}", "{axis}_j{n}", "{axis}{n}", "Joint {n} {AXIS} (mm)"])
def test_headers_declare_points_in_any_order(tmp_path, header):
    values = np.dstack([joints(), noise(6)])
    names = [
        header.format(n=n, axis=axis, AXIS=axis.upper()) for n in range(6) for axis in ("x", "y", "z", "visibility")
    ]
    others = ["speed", "acc_x", "acc_y", "acc_z", "j0_qx", "j0_qy", "j0_qz", "j0_qw"]
    table = pd.DataFrame(np.hstack([values.reshape(1500, -1), noise(8)]), columns=names + others)
    table = table.sample(frac=1, axis=1, random_state=0)[:50]
    table.to_csv(tmp_path / "hand.csv", index=False)
    skeleton = skeleton_of(tmp_path)
    found = table.columns.to_numpy()[np.dstack([skeleton.points, skeleton.confidences])]
    assert sorted(found.reshape(6, 4).tolist()) == np.reshape(names, (6, 4)).tolist()
    assert sorted(table.columns[skeleton.others]) == sorted(others)


def test_sensors_are_no_points_and_hide_none():
    names = [f"{place}_{kind}_{axis}" for place in ("hip", "arm", "leg") for kind in ("acc", "gyro") for axis in "xyz"]
    sensors = pd.DataFrame(joints().reshape(1500, -1), columns=names)
    assert skeleton_of({"hand": sensors}) is None
    both = sensors.join(pd.DataFrame(joints(4).reshape(1500, -1)).add_prefix("f"))
    assert skeleton_of({"hand": both}).points == np.arange(18, 30).reshape(1, 4, 3).tolist()


def test_what_is_not_taken_for_points_is_said(caplog):
    with caplog.at_level(logging.INFO, "tcm"):
        assert skeleton_of({"hand": joints().swapaxes(1, 2).reshape(1500, -1)}) is None  # all the x's come first
        assert skeleton_of({"maps": noise(128, 2, 2)}) is None
    assert "18 channels move together" in caplog.text and "feature maps" in caplog.text


def test_a_third_value_in_doubt_is_asked_about(caplog):
    values = np.dstack([0.5 + joints()[..., :2] / 3, noise(6)])[:300]
    values[100:200, :, 2] = 0.05
    labels = pd.DataFrame({"video": "pen", "label": "dash", "start": STARTS, "end": STARTS + 3})
    with pytest.raises(InputError, match="third=depth or --set third=confidence"):
        detector_learner({"pen": values}, labels, rate=5, validation=0)
    for third, said, missing in [("depth", "3-D, without", []), ("confidence", "2-D, with conf", [[20, 40]])]:
        with caplog.at_level(logging.INFO, "tcm"):
            learn = detector_learner({"pen": values}, labels, rate=5, validation=0, third=third, **SMALL_DETECTOR)
        frontend = learn.dataset.frontend
        opened = frontend.open(find_inputs({"new": values})["new"], Reading())
        assert said in caplog.text and frontend.find_missing(opened).missing == missing


def test_one_array_settles_the_doubt_of_the_others():
    in_doubt = 0.5 + joints() / 3
    for inputs in ({"a": in_doubt, "b": joints()}, {"a": joints(), "b": in_doubt}):
        assert np.shape(skeleton_of(inputs).points) == (1, 6, 3)


def test_arrays_follow_a_run_or_are_refused():
    def read(values, axes):
        columns = [f"0/{point}/{axis}" for point in range(6) for axis in axes]
        return FeatureSet(find_inputs({"new": values}), fixed_rate(5), columns=columns)["new"].values

    in_doubt = np.full((9, 6, 3), [0.4, 0.6, 0.05])
    np.testing.assert_allclose(read(in_doubt, "xyz")[0, :3], [0.4, 0.6, 0.05])
    np.testing.assert_allclose(read(in_doubt, ["x", "y", "confidence"])[0, :3], [np.nan, np.nan, 0.05])
    for values in (joints(7), joints(5), joints()[..., :2], ARRAYS["pixels and a confidence"][0]):
        with pytest.raises(InputError, match=r"the other files have 6 of \(x, y, z\)"):
            read(values, "xyz")
