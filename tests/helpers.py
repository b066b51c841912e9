"What several test files share."

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
SMALL_DETECTOR = {"width": 16, "fused_width": 16, "ie_pairs": 1, "head_widths": (32, 16), "learning_rate": 0.01}


def sets(**settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


QUICK = sets(**SMALL_DETECTOR, updates_per_epoch=3, epochs=1)


def rows(labels):
    return labels.settle().segments[["video", "label", "start", "end", "split"]].to_numpy().tolist()


def person(truth, stretches):
    "What somebody who sees the `truth` would write for these stretches."
    stretches, rows = stretches[["video", "start", "end"]], []
    for video, start, end in stretches.to_numpy():
        own = truth[(truth["video"] == video) & (truth["end"] > start) & (truth["start"] < end)]
        rows.append(own.assign(start=own["start"].clip(lower=start), end=own["end"].clip(upper=end)))
    return pd.concat([stretches.assign(label="[watched]"), *rows])[["video", "label", "start", "end"]]


def snippets(page, language):
    "The fenced blocks in a notebook's prose."
    cells = json.loads((ROOT / "nbs" / f"{page}.ipynb").read_text("utf-8"))["cells"]
    prose = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.findall(rf"```{language}\n(.*?)```", prose, flags=re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for block in snippets(page, "sh") for line in block.splitlines()]


def needs_posix():
    if sys.platform == "win32":
        pytest.skip("needs POSIX signals, or a loopback interface by name")


def torchrun(*arguments):
    "Start two processes that talk over loopback alone."
    needs_posix()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["torchrun", *address, *map(str, arguments)], env=os.environ | environment, check=True, timeout=600)


KILL = 9  # signal.SIGKILL, which Windows lacks

# Runs a command, and sends itself a signal just before its n-th file would be put in place.
STOPPER = """
import os, signal, sys
from tcm.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
left, number, real = int(sys.argv[1]), int(sys.argv[2]), os.fsync
def fsync(file):
    global left
    left -= 1
    os.kill(os.getpid(), number) if left == 0 else real(file)
os.fsync = fsync
main(sys.argv[3:])
"""


def stop(write, how, *arguments):
    needs_posix()
    return subprocess.run(
        [sys.executable, "-c", STOPPER, *map(str, (write, int(how), *arguments))], capture_output=True, text=True
    )


def numbered(number, height=48, width=96):
    "A frame with its number as twelve stripes in the top half, and a white corner at the bottom left."
    picture = np.zeros((height, width, 3), np.uint8)
    picture[: height // 2] = (255 * ((number >> np.arange(width) * 12 // width) & 1))[:, None]
    picture[-height // 4 :, : width // 4] = 255
    return picture


def number_of(picture):
    height, width = picture.shape[:2]
    assert picture[-3, 3, 0] > 127 > picture[-3, -3, 0], "the frame is not upright"
    return int((picture[height // 4, ((np.arange(12) + 0.5) * width / 12).astype(int), 0] > 127) @ (1 << np.arange(12)))


def encode(path, pictures, codec="libx264", times=None, rotation=0, pixels="yuv420p", options=None, **container):
    "Write `pictures` at 25 a second, or at these `times`. With `rotation` they are stored turned, under a flag."
    with av.open(str(path), "w", **container) as file:
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = file.add_stream(codec, rate=25, options={"g": "24"} | quiet | (options or {}))
        stream.codec_context.pix_fmt = pixels
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(picture, -rotation // 90)))
            if number == 0:
                stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
            frame.pts = number if times is None else round(1000 * times[number])
            frame.time_base = Fraction(1, 25 if times is None else 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
