PYTHON ?= python3
BIN := .venv/bin
ELPV_IMAGES = $(shell $(BIN)/python -c 'import elpv_dataset; print(elpv_dataset.__path__[0])')/data/images

.PHONY: demo docs test test-floors lint

# 5% is a rate that ELPV has enough negatives to certify. The cells are the test split's first defective and sound ones.
demo: .venv/installed-demo
	$(BIN)/hf-cbamr train --dataset elpv --preset fast --num_train_epochs 12 \
		--target_fpr 0.05 --thumbnails --output_dir runs/demo --overwrite
	$(BIN)/hf-cbamr predict runs/demo $(ELPV_IMAGES)/cell0013.png $(ELPV_IMAGES)/cell0061.png
	@echo "Open runs/demo/report.html in a browser."

# The site, in build/site. A broken link fails the build.
docs: .venv/installed-dev
	$(BIN)/mkdocs build

test: lint docs
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests on the oldest releases that pyproject.toml allows, in an environment of their own.
test-floors:
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*(d.split(",")[0].replace(">=", "==") for d in p["dependencies"]), sep="\n")' > .venv-floors/floors.txt
	.venv-floors/bin/pip install --constraint .venv-floors/floors.txt --editable '.[test]'
	.venv-floors/bin/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$*]'
	touch $@
