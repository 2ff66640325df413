import base64
import gzip
import io
from pathlib import Path

import numpy as np
import pytest
from aiohttp import FormData
from support.rankers import LABELS
from support.serving import ask, column_ranker

from hf_cbamr import Ranker, workflows
from hf_cbamr.service import answers as answers_module
from hf_cbamr.service.log import Log


@pytest.fixture
def scores_ranker():
    return column_ranker()


def test_images_come_as_bytes_as_a_form_or_in_base64(ranker, photos):
    contents, form = [Path(path).read_bytes() for path in photos], FormData()
    for content in contents:
        form.add_field("file", io.BytesIO(content), filename="../same.jpg")
    encoded = [base64.b64encode(content).decode() for content in contents]
    requests = [
        {"data": form},
        {"json": {"inputs": encoded}},
        {"json": {"inputs": f"data:image/jpeg;base64,{encoded[0]}"}},
    ]
    requests += [{"data": content, "headers": {"Content-Type": "image/jpeg"}} for content in contents]
    by_form, by_json, single, *by_bytes = (body for _, body in ask(ranker, requests))
    for answers in (by_form, by_json, [single, *by_bytes[1:]]):
        np.testing.assert_allclose([one["scores"] for one in answers], ranker.score(photos), atol=1e-5)
    assert len({one["id"] for one in by_form + by_bytes}) == 2 * len(photos)


def test_no_input_is_opened_as_a_path_or_an_address(ranker, photos):
    inputs = [photos[0], "http://127.0.0.1:9/a.jpg", {"path": photos[0]}, base64.b64encode(photos[0].encode()).decode()]
    requests = [*({"json": {"inputs": one}} for one in inputs), {"data": photos[0].encode()}, {"data": photos[0]}]
    answers = ask(ranker, [*requests, {"data": bytes(50_001)}])
    assert [status for status, _ in answers] == [400, 400, 400, 422, 422, 415, 413]
    assert all(body["error"] and not body.get("scores") for _, body in answers) and answers[4][1]["action"] == "review"


def test_a_body_is_read_by_its_content_type_alone(text_ranker):
    as_json = {"Content-Type": "application/json"}
    good = [
        {"json": {"inputs": "good film"}},
        {"data": "good film"},
        {"json": {"inputs": ["bad", " "], "ids": ["a", 7]}},
    ]
    bad = [{}, [], {"inputs": []}, {"inputs": 3}, {"inputs": None}, {"inputs": "a", "ids": ["x", "y"]}]
    bad += [{"inputs": "a", "subjects": ["x", "y"]}, {"inputs": "a", "parameters": {"top_k": 1}}]
    others = [{"data": "{", "headers": as_json}, {"data": b"\xff", "headers": {"Content-Type": "text/plain"}}]
    others += [{"data": {"text": "a"}}, {"json": {"inputs": ["a"] * 257}}]
    answers = ask(text_ranker, [*good, *({"json": body} for body in bad), *others, {"path": "/metrics"}])
    assert [status for status, _ in answers] == [200] * 3 + [400] * 10 + [415, 413, 200]
    expected = text_ranker.predict(["good film"])[0]
    for _, answer in answers[:2]:
        assert (
            answer["scores"] == pytest.approx(expected["scores"], abs=1e-5) and answer["action"] == expected["action"]
        )
    assert [(one["id"], bool(one["error"])) for one in answers[2][1]] == [("a", False), ("7", True)]
    assert 'hf_cbamr_requests_total{status="400"} 10.0' in answers[-1][1]


def test_pairs(text_ranker):
    text_ranker.processor.text_pairs = True
    ranker = Ranker(text_ranker.model, text_ranker.processor, labels=LABELS)
    bodies = [{"text": "good", "text_pair": "bad"}, [["good", "bad"]], ["good", "bad"]]
    single, listed, unpaired = ask(ranker, [{"json": {"inputs": body}} for body in bodies])
    np.testing.assert_allclose(
        [single[1]["scores"], listed[1][0]["scores"]], ranker.score([("good", "bad")] * 2), atol=1e-5
    )
    assert unpaired[0] == 400


def test_a_token_guards_all_but_the_health_check(scores_ranker, tmp_path):
    requests = [{"json": {"inputs": 1}, "headers": {"Authorization": f"Bearer {word}"}} for word in ("sesame", "é", "")]
    answers = ask(scores_ranker, [*requests, {"path": "/metrics"}, {"path": "/health"}], token="sesame")
    assert [status for status, _ in answers] == [200, 401, 401, 401, 200]
    for host in ("0.0.0.0", "", "::", "server.invalid"):
        with pytest.raises(ValueError, match="needs a token"):
            workflows.serve(tmp_path / "absent", host=host)


@pytest.mark.parametrize("header", ["bearer sesame", "BEARER  sesame"])
def test_the_scheme_has_no_case(header, scores_ranker):
    requests = [{"json": {"inputs": 1}, "headers": {"Authorization": one}} for one in (header, header.upper())]
    assert [status for status, _ in ask(scores_ranker, requests, token="sesame")] == [200, 401]


def test_a_failure_stays_with_its_request(scores_ranker, monkeypatch):
    score = answers_module.score_each

    def fail_on_13(scorer, items, *others, **options):
        return 1 / 0 if 13 in items else score(scorer, items, *others, **options)

    monkeypatch.setattr(answers_module, "score_each", fail_on_13)
    answers = ask(scores_ranker, [{"json": {"inputs": number}} for number in range(10, 16)])
    assert [status for status, _ in answers] == [200, 200, 200, 500, 200, 200]
    assert [body["scores"] for status, body in answers if status == 200] == [[10], [11], [12], [14], [15]]


def test_a_bad_item_gets_its_own_error(scores_ranker, text_ranker, ranker, photos):
    photo = base64.b64encode(Path(photos[0]).read_bytes()).decode()
    for own, good, bad in [
        (scores_ranker, 1, [None, "n/a", True, 10**400, float("nan"), [1, 2], {"score": [[1]]}, {"score": 10**400}]),
        (text_ranker, "good", [None, 3, ["a", "b"], {"words": "a"}, "", "\ud83d"]),
        (ranker, photo, [None, 3, "no base64!", "é", "", photo[:200]]),
    ]:
        (status, listed), (_, alone) = ask(own, [{"json": {"inputs": one}} for one in ([good, *bad, good], good)])
        assert status == 200
        for answer in (listed[0], listed[-1]):
            assert answer["scores"] == pytest.approx(alone["scores"], abs=1e-5)
        assert [(bool(one["error"]), one["action"]) for one in listed[1:-1]] == [(True, "review")] * len(bad)


def test_compressed_and_damaged_bodies(scores_ranker, ranker, caplog):
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    bodies = [gzip.compress(b'{"inputs": 1}'), b'{"inputs": 1}', gzip.compress(b" " * 60_000)]
    answers = ask(scores_ranker, [*({"data": body, "headers": headers} for body in bodies), {"path": "/absent"}])
    forms = [b"--b\r\nContent-Disposition: form-data; name=a; filename=a\r\n\r\ncut short", b"no part"]
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    answers += ask(ranker, [{"data": form, "headers": headers} for form in forms])
    assert [status for status, _ in answers] == [200, 400, 413, 404, 400, 400]
    assert all(body["error"] for _, body in answers[1:])
    assert not [record for record in caplog.records if record.exc_info]


def test_subjects_of_a_ranker_that_decides_per_row_only_go_into_the_log(scores_ranker, tmp_path):
    log = tmp_path / "log.jsonl"
    request = {"json": {"inputs": [1, 2], "ids": ["a", "b"], "subjects": ["patient-7", "patient-7"]}}
    [(_, answers)] = ask(scores_ranker, [request], Log(log, scores_ranker))
    assert [one["id"] for one in answers] == ["a", "b"] and log.read_text().count("patient-7") == 2


def test_another_file_is_never_appended_to(scores_ranker, tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(FileExistsError):
        workflows.serve(scores_ranker, log=tmp_path / "mine.csv")
