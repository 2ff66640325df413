"""The docs' Python examples run, their commands parse, and their links lead somewhere."""

import argparse
import re
import runpy
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from support.tiny import LABELS, save_base_model, write_photos

from hf_cbamr.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "metrics/tpr_at_fpr/README.md", ROOT / "model_cards/README.md"]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def python_blocks(page):
    return re.findall(r"(?<!<!-- not-run -->\n)^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    photos, model = write_photos(folder / "photos"), save_base_model("timm", folder / "tiny-model")
    flags = f"--dataset {photos} --model {model} --preset fast --image_size 32 --max_steps 2 --save_strategy no"
    main(["train", *flags.split(), "--labels", *LABELS, "--output_dir", str(folder / "my-ranker")])
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.stem)
def test_examples_run(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "work"))
    namespace = {}
    for block in python_blocks(page):
        # A tiny local model stands in for the pretrained one, so that no download is needed.
        exec(compile(block.replace('"timm/resnet18.a1_in1k"', '"tiny-model"'), str(page), "exec"), namespace)


@each_page
def test_commands_parse(page, monkeypatch):
    class Parsed(Exception):
        pass

    def stopping(parse):
        def parse_and_stop(parser, argv=None):
            parse(parser, argv)
            raise Parsed

        return parse_and_stop

    for name in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
    text = page.read_text().replace("\\\n", " ")
    for command, flags in re.findall(
        r"^(?:hf-cbamr |accelerate launch .*recipes/)([\w-]+)(?:\.py)?([^$\n]*)$", text, re.M
    ):
        with pytest.raises(Parsed):
            if command in COMMANDS:
                import_module(f"hf_cbamr.cli.{command.replace('-', '_')}").main(shlex.split(flags, comments=True))
            else:
                monkeypatch.setattr("sys.argv", [command, *shlex.split(flags, comments=True)])
                runpy.run_path(str(ROOT / f"recipes/{command}.py"), run_name="__main__")


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
