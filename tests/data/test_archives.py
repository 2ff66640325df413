import io
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_cbamr.data.cache import cache_dir
from hf_cbamr.data.files import list_files
from hf_cbamr.data.readers import archives
from hf_cbamr.data.readers.archives import extract


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(params=["data.zip", "data.tar.gz"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_files_come_out_without_clutter_and_a_changed_archive_is_noticed(archive):
    pack(archive, {"./a/é.txt": b"1", "a\\b.txt": b"2", "__MACOSX/a/._b.txt": b"", "a/.DS_Store": b""})
    folder = extract(archive)
    assert {name: (folder / name).read_bytes() for name in list_files(folder)} == {"a/b.txt": b"2", "a/é.txt": b"1"}
    assert list_files(extract(pack(archive, {"c.txt": b"3"}))) == ["c.txt"]


def test_callers_at_the_same_time_share_one_unpacking(archive, monkeypatch):
    pack(archive, {f"{index}.txt": b"x" for index in range(200)})
    calls, unpack = [], archives._unpack
    monkeypatch.setattr(archives, "_unpack", lambda *args: calls.append(unpack(*args)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(list_files(extract(archive))), range(4))) == [200] * 4
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{tmp}/out.txt", "C:/out.txt"])
def test_nothing_is_written_outside_the_folder(archive, tmp_path, name):
    with pytest.raises(ValueError, match="outside its folder"):
        extract(pack(archive, {"fine.txt": b"", name.format(tmp=tmp_path): b"x"}))
    assert not [*tmp_path.rglob("*.txt"), *cache_dir().rglob("*.txt")]


def test_hard_links_are_copied_and_symbolic_links_refused(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a").write_text("same")
    (folder / "b").hardlink_to(folder / "a")
    assert (extract(shutil.make_archive(tmp_path / "hard", "tar", folder)) / "b").read_text() == "same"
    (folder / "c").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="link"):
        extract(shutil.make_archive(tmp_path / "soft", "tar", folder))


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_FILES"])
def test_limits(archive, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 2)
    with pytest.raises(ValueError, match="the limits are"):
        extract(pack(archive, dict.fromkeys("abc", b"x")))


@pytest.mark.parametrize("kept", [0, 0.3, 0.6])
def test_an_archive_cut_short_is_refused(archive, kept):
    content = pack(archive, {f"{index}.txt": str(index**40).encode() for index in range(300)}).read_bytes()
    archive.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(ValueError, match="Cannot unpack"):
        extract(archive)


def test_a_plain_tar_cut_between_two_files_is_refused(tmp_path):
    folder = extract(pack(tmp_path / "data.zip", dict.fromkeys("abc", b"x")))
    path = tmp_path / "data.tar"
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(folder, ".")
    path.write_bytes(path.read_bytes()[: 3 * tarfile.BLOCKSIZE])
    with pytest.raises(ValueError, match="Cannot unpack"):
        extract(path)


def test_a_gzip_file_with_a_wrong_checksum_is_refused(tmp_path):
    content = pack(path := tmp_path / "data.tar.gz", {"a": b"x"}).read_bytes()
    path.write_bytes(content[:-8] + bytes(4) + content[-4:])
    with pytest.raises(ValueError, match="Cannot unpack"):
        extract(path)


def test_a_zip_in_parts_needs_all_of_them(tmp_path):
    content = pack(tmp_path / "whole.zip", {"a": bytes(range(256)) * 9}).read_bytes()
    for part in range(3):
        (tmp_path / f"x.zip.00{part + 1}").write_bytes(content[part * 900 : (part + 1) * 900])
    assert (extract(tmp_path / "x.zip.001") / "a").read_bytes() == bytes(range(256)) * 9
    (tmp_path / "x.zip.002").unlink()
    with pytest.raises(FileNotFoundError, match=r"x\.zip\.002 is missing"):
        extract(tmp_path / "x.zip.001")
    (tmp_path / "x.zip.003").unlink()
    with pytest.raises(ValueError, match="last part"):
        extract(tmp_path / "x.zip.001")
