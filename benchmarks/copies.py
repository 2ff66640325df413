"""How many resized or re-encoded copies are found, and how many distinct files are taken for copies."""

import io
import os
import warnings

import numpy as np
from _timing import print_table
from PIL import Image

from hf_cbamr.data.checks import fingerprints_of
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.splits import read_column
from hf_cbamr.modalities.fingerprints import Fingerprint, group_copies, of_image, stack_sketches
from hf_cbamr.modalities.images import open_image
from hf_cbamr.provenance.sketch_hashes import hash_sketches, match_sketches

COPIES = 300


def copy_of(image: Image.Image, kind: int) -> Fingerprint:
    """A poor JPEG, a JPEG of half the size, or 64 pixels without smoothing."""
    content = io.BytesIO()
    if kind == 0:
        image.save(content, "JPEG", quality=50)
    elif kind == 1:
        image.resize((image.width // 2, image.height // 2)).save(content, "JPEG", quality=75)
    else:
        image.resize((64, 64), Image.NEAREST).save(content, "PNG")
    return of_image("", open_image(content.getvalue()))


def main() -> None:
    warnings.simplefilter("ignore")
    table = []
    for name, source in {"ELPV": "elpv", "Knee": f"{os.environ['HF_CBAMR_DATA']}/knee/knee.tar"}.items():
        rows = DataOptions(source).load(split=False, link_copies=False)["test"]
        images = read_column(rows, "image")
        chosen = np.random.default_rng(0).choice(len(rows), COPIES, replace=False)
        found = fingerprints_of(rows) + [copy_of(open_image(images[row]), i % 3) for i, row in enumerate(chosen)]
        contents = np.array([one.content for one in found])
        own, copies = np.split(group_copies(contents, stack_sketches(found)), [len(rows)])
        merged = len(set(contents[: len(rows)])) - len(set(own))
        # A stored record of half of the images, against the copies of those and the other half.
        sketches = stack_sketches(found)
        half = np.union1d(chosen, np.arange(0, len(rows), 2))
        stored, asked = match_sketches(*hash_sketches(sketches[half]), sketches)
        is_right = np.concatenate([own, own[chosen]])[asked] == own[half[stored]]
        others = np.setdiff1d(np.arange(len(rows)), half)
        mistaken = np.isin(others, asked[~is_right]).sum()
        table.append(
            [
                name,
                f"{len(rows):,}",
                f"{np.sum(copies == own[chosen])} of {COPIES}",
                f"{merged} ({merged / len(rows):.1%})",
                f"{np.sum(np.unique(asked[is_right]) >= len(rows))} of {COPIES}",
                f"{mistaken} ({mistaken / len(others):.1%})",
            ]
        )
    header = ["Copies found", "Distinct images taken for copies"]
    print_table(["Data", "Images", *header, *(f"{name}, from a record" for name in header)], table)


if __name__ == "__main__":
    main()
