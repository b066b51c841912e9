"Generated annotation files, named and laid out as each benchmark's are."

import json


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))


def write_detection(folder):
    durations = {f"film{letter}": 30.0 + 4 * number for number, letter in enumerate("abcdef")}
    held_out, actions = list(durations)[3:], [(0, 2.0, 9.5), (1, 11.0, 17.0), (0, 21.0, 28.0)]
    named = [{"label": ["Diving", "Rowing"][kind], "segment": [start, end]} for kind, start, end in actions]

    videos = {f"v_{name}": {"duration_second": seconds, "annotations": named} for name, seconds in durations.items()}
    write(folder / "activitynet/anet_anno_action.json", videos)
    lines = [
        f"v_{name},{30 * seconds:.0f},{seconds},30.0,30.0,{'validation' if name in held_out else 'training'},896"
        for name, seconds in durations.items()
    ]
    header = "video,numFrame,seconds,fps,rfps,subset,featureFrame"
    write(folder / "activitynet/video_info_new.csv", "\n".join([header, *lines]))

    videos = {
        name: {"subset": "Test" if name in held_out else "Validation", "duration": seconds, "fps": 30.0}
        | {"annotations": named}
        for name, seconds in durations.items()
    }
    write(folder / "thumos14/thumos14.json", {"version": "Thumos14-30fps", "database": videos})

    files = {"charades/charades.json": 1, "multithumos/multithumos.json": 1, "tsu/smarthome_CS_51.json": 20}
    for file, scale in files.items():  # TSU counts frames
        rows = [[kind, round(scale * start), round(scale * end)] for kind, start, end in actions]
        videos = {
            name: {"subset": "testing" if name in held_out else "training", "duration": round(scale * seconds)}
            | {"actions": rows}
            for name, seconds in durations.items()
        }
        write(folder / file, videos)


def write_recognition(folder):
    clips = [(number, number % 2, ["Holding something", "Closing something"][number % 2]) for number in range(1, 7)]
    write(folder / "finegym/gym99_val_element.txt", "".join(f"gym_E_{n}_A_1 {kind}\n" for n, kind, _ in clips))
    write(folder / "sthv1/something-something-v1-validation.csv", "".join(f"{n};{name}\n" for n, _, name in clips))
    lines = "".join(f"{name},film{n},10,20,val,0\n" for n, _, name in clips)
    write(folder / "kinetics400/kinetics-400_val.csv", "label,youtube_id,time_start,time_end,split,is_cc\n" + lines)
