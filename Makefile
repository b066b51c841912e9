# Every target sets up .venv first, so each works on a fresh clone.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
READY := .venv/.ready
# Tests run two at a time with one thread each, which is quicker than one at a time with two.
SINGLE := OMP_NUM_THREADS=1

.PHONY: demo test test-all checks export lab docs accuracy pixels study views labelling ablations rules scaling speed

demo: $(READY)
	.venv/bin/tcm demo

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[dev]'
	touch $@

test: checks
	$(SINGLE) nbdev_test --n_workers 2
	$(SINGLE) pytest --quiet --numprocesses 2 -m 'not slow'

test-all: checks
	$(SINGLE) nbdev_test --n_workers 2 --flags slow
	$(SINGLE) pytest --quiet --numprocesses 2

checks: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check nbs tests
	.venv/bin/pytest --quiet tests/test_source.py
	.venv/bin/mypy

# A deleted notebook would leave its module behind, so the old modules go first.
export: $(READY)
	.venv/bin/ruff format nbs tests
	find tcm -type f ! -name __init__.py ! -name py.typed -delete
	.venv/bin/nbdev_clean
	.venv/bin/nbdev_export
	cp nbs/viz/*.css nbs/viz/*.jinja nbs/viz/*.js tcm/viz/

lab: $(READY)
	.venv/bin/jupyter lab nbs

# Without Quarto nbdev would try to install it with sudo, so we look first.
docs: $(READY)
	@command -v quarto >/dev/null || { echo 'The site needs Quarto: see https://quarto.org/docs/get-started/'; exit 1; }
	rm -rf _proc
	.venv/bin/nbdev_readme
	sed -E -i.old 's#\]\(([a-z0-9_/]+\.(ipynb|png))#](nbs/\1#g' README.md && rm README.md.old
	rm -rf _proc
	.venv/bin/nbdev_docs --n_workers 2

# All but `scaling` measure only what is missing from data/measured/, and can be stopped and started again.
accuracy: pixels study views labelling
accuracy pixels study views labelling ablations rules scaling: $(READY)
	.venv/bin/nbdev_test --path nbs/benchmarks/$@.ipynb --flags measure --do_print

speed: $(READY) .peer/.ready
	.venv/bin/nbdev_test --path nbs/benchmarks/speed.ipynb --flags measure --do_print

# The peer's packages go in a folder of their own, and run on the same PyTorch as ours.
.peer/.ready: $(READY)
	.venv/bin/pip install --quiet --no-deps --target .peer mmaction2==1.2.0 'mmcv-lite<2.2' mmengine \
		addict einops 'importlib_metadata<9' opencv-python-headless yapf zipp
	touch $@
