"""Open a text file in whichever encoding it has."""

import codecs
import re
import warnings
from pathlib import Path
from typing import TextIO

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def open_text(path: Path) -> TextIO:
    """Open a file in the encoding that it turns out to have, keeping its line ends."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{path} is a spreadsheet or a compressed file under another name. Save it as plain CSV.")
    unmarked = "utf-8" if 0 not in start[:2] else "utf-16-be" if start[0] == 0 else "utf-16-le"
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), unmarked)
    bad_line, has_unicode = 0, False
    with path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8" else "surrogatepass") as text:
        for number, line in ((number, line) for number, line in enumerate(text, start=1) if not line.isascii()):
            bad_line = bad_line or (number if re.search("[\ud800-\udfff]", line) else 0)
            has_unicode = has_unicode or bool(re.search("[^\0-\x7f\udc80-\udcff]", line))
    if not bad_line:
        return path.open(encoding=encoding.replace("utf-8", "utf-8-sig"), newline="")
    problem = f"{path} is not valid {encoding.upper()} at line {bad_line}"
    if has_unicode:  # The file is damaged or mixed; another code page would garble the rest.
        raise ValueError(f"{problem}. Save it as UTF-8.")
    warnings.warn(f"{problem}, so it was read as Windows-1252. If that is wrong, save it as UTF-8.", stacklevel=3)
    return path.open(encoding="cp1252", errors="replace", newline="")
