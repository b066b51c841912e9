"The package is what the notebooks export, and its imports point one way."

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT

MODELS = ["mrca", "ie", "norm_location", "mcmnet", "losses", "dmt", "dmtnet", "encoder"]
LAYERS = [
    ["core", "features", "sampling", "windows", "joined", *MODELS],
    ["io", "generated"],
    ["metrics"],
    ["recipe"],
    ["frontends"],
    ["inference"],
    ["viz", "flops"],
    ["analysis"],
    ["train"],
    ["results", "bench", "demo"],
    ["cli"],
]


def modules(root):
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_the_package_matches_the_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "settings.ini", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=tmp_path, check=True)
    fresh, committed = modules(tmp_path / "tcm"), modules(ROOT / "tcm")
    assert [name for name in fresh | committed if fresh.get(name) != committed.get(name)] == [], "run `make export`"


def test_the_pages_files_match_too():
    source, copy = (
        {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".css", ".jinja", ".js")}
        for folder in (ROOT / "nbs/viz", ROOT / "tcm/viz")
    )
    assert "player.js" in source and source == copy, "run `make export`"


def test_imports_point_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path, source in modules(ROOT / "tcm").items():
        parts = path.removesuffix(".py").split("/")
        if parts[-1].startswith("_"):
            assert set(imports(source)) <= sys.stdlib_module_names, path
            continue
        for name in imports(source):
            dots, top = len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")[0]
            if name == "tcm":  # which loads nothing by itself
                assert parts == ["cli"], path
            elif dots or top == "tcm":
                target = [*parts[:-dots], top][0] if dots else name.split(".")[1]
                assert level[target] <= level[parts[0]], f"{path} imports {name}"
                assert parts[0] not in MODELS or target in MODELS, f"{path} imports {name}"
            elif top == "fastai":
                assert parts[0] == "train", path
            elif parts[0] in MODELS and top not in sys.stdlib_module_names:
                assert top == "torch" or (top, parts[0]) in [("timm", "dmtnet"), ("numpy", "encoder")], (
                    f"{path} imports {name}"
                )


def test_a_chapter_uses_only_what_has_been_taught():
    taught = {
        "tcm.generated",
        "tcm.core.settings",
        "tcm.core.devices",
        "tcm.core.batches",
    }  # data, and three that are explained where used
    for path in sorted((ROOT / "nbs").glob("[0-9]*.ipynb")):
        for cell in json.loads(path.read_text("utf-8"))["cells"]:
            source = "".join(cell["source"])
            if "## In the package" in source:
                break
            taught |= {f"tcm.{name}" for name in re.findall(r"default_exp (\S+)", source)}
            for name in imports(source) if cell["cell_type"] == "code" else []:
                assert name in taught or not re.match(r"tcm\.(?!viz\.)", name), f"{path.name} imports {name}"
    assert "tcm.results" in taught


def test_only_front_ends_ask_what_kind_an_input_is():
    asking = r"\b(is_video|is_pose|Frozen|Learned|Poses|BodyScaler|StepReader|FrameCache)\b|frontend\.kind (==|!=|in) "
    for path, source in modules(ROOT / "tcm").items():
        if not path.startswith(("frontends/", "io/", "_", "core/migrations")):
            assert not re.search(asking, source), path


def loaded(code):
    code += "\nimport sys; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())


def test_importing_the_package_loads_nothing():
    assert not {name for name in loaded("import tcm") if name.startswith(("tcm.", "numpy", "torch"))}


def test_detecting_loads_neither_fastai_nor_a_label_reader():
    names = loaded("import tcm; tcm.detect_files, tcm.Recognizer, tcm.export")
    assert "tcm.inference.detector" in names and not names & {"fastai", "tcm.io.labels.read", "tcm.io.labels.columns"}


def test_help_imports_no_torch():
    code = "import sys, tcm.cli\ntry: tcm.cli.main(['--help'])\nfinally: print(sorted(sys.modules))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "train-clips" in printed and "'typer'" in printed and "'torch'" not in printed


def test_notebook_outputs_are_small_and_portable():
    for path in (ROOT / "nbs").rglob("[!.]*.ipynb"):
        assert path.stat().st_size < 600_000, path
        for output in (
            item for cell in json.loads(path.read_text("utf-8"))["cells"] for item in cell.get("outputs", [])
        ):
            text = json.dumps([output.get("text"), output.get("data", {}).get("text/plain")])
            assert output["output_type"] != "error" and not re.search(r"/(tmp|home|root|Users|\.venv)/", text), path
