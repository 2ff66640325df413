from support.tiny import write_photos

from hf_cbamr.modalities.images import open_image
from hf_cbamr.training import decoded


def test_images_are_decoded_once_as_far_as_the_bound_allows(tmp_path, monkeypatch):
    write_photos(tmp_path, per_class=2, size=10)
    monkeypatch.setattr(decoded, "MOST_BYTES", 4 * 400)
    paths, cache, calls = sorted(tmp_path.glob("*/*.jpg")), decoded.DecodedImages(), []
    sources = [{"path": "same.jpg", "bytes": path.read_bytes()} for path in paths[:2]] + paths[2:]
    for _ in range(3):
        images = [cache.get(source, lambda one: calls.append(one) or open_image(one)) for source in sources]
        assert images == [open_image(path) for path in paths]
    assert calls == sources + 2 * sources[4:]
