"""No client can spoil the server for the others. The tests follow the order of events, and never a clock."""

import asyncio
import base64
import errno
import functools
import gzip
import io
import threading
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from support.serving import PATIENCE, ask, column_ranker, serving, status_on

from hf_cbamr.service import answers, costs, lanes, server, uploads
from hf_cbamr.service.costs import Costs
from hf_cbamr.service.log import Log
from hf_cbamr.service.refusals import RefusedError
from hf_cbamr.service.request_bodies import Inputs


def in_event_loop(test):
    @functools.wraps(test)
    def run(*fixtures, **named):
        asyncio.run(test(*fixtures, **named))

    return run


class Gate:
    """Stands before the model, records its rounds, and holds those with an item that `holds` until it is opened."""

    def __init__(self, monkeypatch, holds=lambda item: True):
        self.rounds = []
        self.opened = threading.Event()
        score = answers.score_each

        def gated(scorer, items, *others, **options):
            self.rounds.append(items)
            if any(map(holds, items)):
                self.opened.wait(PATIENCE)
            return score(scorer, items, *others, **options)

        monkeypatch.setattr(answers, "score_each", gated)

    async def reached(self):
        while not self.rounds:
            await asyncio.sleep(0.005)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def scan(side, syntax, pixel_bytes=None):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(np.zeros((side, side), np.uint16), "MONOCHROME2", 16)
    dataset.PixelData = bytes(pixel_bytes or 2 * side**2)
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.file_meta.TransferSyntaxUID = syntax
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def weigh(modality, items):
    """With the default limits."""
    return Costs(modality, 32, 10_000_000, 70_000_000).weigh(Inputs(items, ["id"] * len(items), None, True))


def test_too_many_pixels_are_refused_from_the_header(ranker, monkeypatch):
    deflated = pydicom.uid.DeflatedExplicitVRLittleEndian
    fitting = [encoded(Image.new("RGB", (300, 300))), encoded(Image.new("RGBA", (200, 200))), scan(200, deflated)]
    too_large = [
        encoded(Image.new("RGB", (400, 300)), "JPEG"),
        encoded(Image.new("P", (300, 300)), transparency=0),
        encoded(Image.new("I;16", (300, 300))),
        encoded(Image.new("L", (31_000, 1))),
        scan(300, deflated),
        scan(10, deflated, pixel_bytes=300_000),
    ]
    gate = Gate(monkeypatch, holds=lambda _: False)
    inputs = [base64.b64encode(content).decode() for content in fitting + too_large]
    [(status, listed)] = ask(ranker, [{"json": {"inputs": inputs}}], max_pixels=100_000)
    assert status == 200 and all(one["scores"] for one in listed[:3])
    assert all("limit" in one["error"] for one in listed[3:])
    assert gate.rounds == [fitting]


def test_the_default_limits_lie_above_what_people_send():
    photo = encoded(Image.new("1", (4032, 3024)))
    largest_photo = encoded(Image.new("1", (9248, 6936)))
    assert not any(isinstance(one, ValueError) for one in weigh("image", [largest_photo, *[photo] * 40]).inputs.items)
    assert weigh("text", ["word " * 3000] * 256).shares
    for modality, items in [("image", [largest_photo] * 10), ("text", ["word " * 20_000] * 41)]:
        with pytest.raises(RefusedError, match="Send fewer") as refusal:
            weigh(modality, items)
        assert refusal.value.status == 413


@in_event_loop
async def test_a_short_text_does_not_wait_for_a_long_one(text_ranker, monkeypatch):
    monkeypatch.setattr(costs, "_ROUND_TOKENS", 1)  # since the tiny model reads few tokens
    long_text = "good bad " * 1200
    expected = text_ranker.score([long_text, "good"])
    gate = Gate(monkeypatch, holds=lambda text: text == long_text)
    async with serving(text_ranker) as client:
        slow = client.send([long_text])
        await gate.reached()
        _, short = await client.send("good")
        assert not slow.done() and (await client.ask("/health"))[0] == 200
        gate.opened.set()
        _, [long] = await slow
    np.testing.assert_allclose([long["scores"], short["scores"]], expected, atol=1e-5)


@in_event_loop
async def test_requests_take_turns_and_keep_their_order(text_ranker, monkeypatch):
    monkeypatch.setattr(costs, "_ROUND_TOKENS", 1)
    texts = ["good " * (1 + number % 5) + "bad" for number in range(40)]
    expected = text_ranker.score(texts)
    gate = Gate(monkeypatch)
    async with serving(text_ranker) as client:
        many = client.send(texts)
        await gate.reached()
        single = client.send("film")
        await client.until("waiting_inputs", 41)
        gate.opened.set()
        (_, listed), _ = await asyncio.gather(many, single)
    assert "film" in gate.rounds[1] and len(gate.rounds) > 3
    np.testing.assert_allclose([one["scores"] for one in listed], expected, atol=1e-5)


@in_event_loop
async def test_nothing_is_scored_or_logged_for_a_client_that_has_left(tmp_path, monkeypatch):
    ranker = column_ranker()
    gate = Gate(monkeypatch)
    async with serving(ranker, Log(tmp_path / "log.jsonl", ranker)) as client:
        leaving = [client.send(1)]
        await gate.reached()
        leaving.append(client.send([2, 3]))
        await client.until("waiting_inputs", 3)
        for task in leaving:
            task.cancel()
        await client.until("waiting_inputs", 0)
        gate.opened.set()
        assert (await client.send(4))[0] == 200
        await client.until("waiting_bytes", 0)
    assert gate.rounds == [[1], [4]] and len((tmp_path / "log.jsonl").read_text().splitlines()) == 1


@in_event_loop
async def test_a_full_queue_refuses_the_largest_requests_first_and_then_fails_the_health_check(monkeypatch):
    gate = Gate(monkeypatch)
    async with serving(column_ranker()) as client:
        taken = [client.send([1] * 256) for _ in range(4)]
        await client.until("waiting_inputs", 1024)
        assert (await client.send([1] * 256))[0] == 503
        waiting = 1024
        for count in (2, 120, 64, 32, 16, 10):
            taken.append(client.send([1] * count))
            waiting += count
            await client.until("waiting_inputs", waiting)
        assert (await client.send([1] * 8))[0] == (await client.ask("/health"))[0] == 503
        gate.opened.set()
        assert {status for status, _ in await asyncio.gather(*taken)} == {200}
        assert (await client.ask("/health"))[0] == 200


@in_event_loop
async def test_both_lanes_share_the_limit_and_the_slow_one_leaves_room(text_ranker, monkeypatch):
    monkeypatch.setattr(lanes, "MAX_WAITING_INPUTS", 16)
    monkeypatch.setattr(costs, "_ROUND_TOKENS", 1)
    slow = ["good bad " * 5] * 4
    gate = Gate(monkeypatch)
    async with serving(text_ranker) as client:
        taken = [client.send(slow) for _ in range(4)]
        await client.until("waiting_inputs", 16)
        assert (await client.send(slow[:1]))[0] == (await client.send(["good"] * 3))[0] == 503
        taken.append(client.send(["good"] * 2))
        await client.until("waiting_inputs", 18)
        gate.opened.set()
        assert {status for status, _ in await asyncio.gather(*taken)} == {200}


@in_event_loop
async def test_arriving_bodies_count_and_slow_ones_give_way(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 100_000)
    monkeypatch.setattr(uploads, "_SMALL_BYTES", 1000)
    monkeypatch.setattr(uploads, "SLOW_SECONDS", PATIENCE)
    large = {"data": b'{"inputs": 1}'.ljust(40_000), "headers": {"Content-Type": "application/json"}}
    async with serving(column_ranker()) as client:
        largest = await client.start_upload(50_000, b" " * 49_999)
        other = await client.start_upload(50_000, b" " * 49_995)
        await client.until("waiting_bytes", 99_994)
        assert (await client.ask(**large))[0] == 503
        assert (await client.send(1))[0] == 200
        monkeypatch.setattr(uploads, "SLOW_SECONDS", 0)
        assert (await client.ask(**large))[0] == 200
        assert await status_on(largest) == 503
        await client.until("waiting_bytes", 49_995)
        other[1].close()
        await client.until("waiting_bytes", 0)


@in_event_loop
async def test_a_stalled_upload_ends(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SILENT_SECONDS", 0.01)
    async with serving(column_ranker()) as client:
        assert await status_on(await client.start_upload(100, b"{")) == 408


@in_event_loop
async def test_a_model_that_hangs_ends_requests_and_fails_the_health_check(monkeypatch):
    gate = Gate(monkeypatch)
    async with serving(column_ranker(), max_seconds=0.2) as client:
        assert (await client.send(1))[0] == (await client.send(2))[0] == 504
        assert (await client.ask("/health"))[0] == 503
        gate.opened.set()


@in_event_loop
async def test_a_stopping_server_answers_an_upload_that_goes_on():
    async with serving(column_ranker()) as client:
        reader, writer = await client.start_upload(13, b'{"inp')
        await client.until("waiting_bytes", 5)
        client.stop.set()
        while (await client.ask("/health"))[0] == 200:
            await asyncio.sleep(0.005)
        writer.write(b'uts": 1}')
        assert await status_on((reader, writer)) == 200


@in_event_loop
async def test_a_stopping_server_does_not_wait_for_ever_for_an_upload(monkeypatch):
    monkeypatch.setattr(server, "SECONDS_FOR_LAST_UPLOADS", 0)
    async with serving(column_ranker()) as client:
        stalled = await client.start_upload(13, b'{"inp')
        await client.until("waiting_bytes", 5)
        client.stop.set()
        assert await status_on(stalled) == 503


@in_event_loop
async def test_health_follows_the_model_without_waiting_for_a_request(ranker, text_ranker, tmp_path):
    for own in (ranker, text_ranker):
        log = tmp_path / f"{own.scorer.modality}.jsonl"
        weight = list(own.model.parameters())[-1].data
        async with serving(own, Log(log, own)) as client:
            statuses = [(await client.ask("/health"))[0]]
            for value in (float("nan"), 0):
                weight.fill_(value)
                statuses.append((await client.ask("/health"))[0])
        assert statuses == [200, 503, 200] and not log.read_text()


@in_event_loop
async def test_health_follows_the_log(tmp_path, monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, content):
            if content:
                raise OSError(errno.ENOSPC, "No space left on device")

    ranker = column_ranker()
    async with serving(ranker, Log(tmp_path / "log.jsonl", ranker)) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", lambda *_, **__: FullFile())
            for status, answer in (await client.send(1), await client.ask("/health")):
                assert status == 503 and "No space left" in answer["error"]
        assert (await client.ask("/health"))[0] == (await client.send(1))[0] == 200


@pytest.mark.parametrize(("fault", "status"), [("memory", 503), ("not finite", 500), ("refusal", 500)])
@in_event_loop
async def test_a_failing_model_is_not_blamed_on_the_inputs(fault, status, text_ranker, tmp_path, monkeypatch):
    def fail(_, __, output):
        if fault == "memory":
            raise MemoryError
        if fault == "refusal":
            raise ValueError("The model refuses.")
        output.logits.fill_(float("nan"))

    monkeypatch.setattr("gc.collect", lambda: 0)
    log = tmp_path / "log.jsonl"
    async with serving(text_ranker, Log(log, text_ranker)) as client:
        assert (await client.send(" "))[0] == 422
        hook = text_ranker.model.register_forward_hook(fail)
        assert (await client.send("good"))[0] == (await client.send(["good", "bad"]))[0] == status
        with monkeypatch.context() as patch:
            patch.setattr(lanes.Lane, "is_busy", True)
            assert (await client.ask("/health"))[0] == 503
        hook.remove()
        assert (await client.ask("/health"))[0] == 200
    assert len(log.read_text().splitlines()) == 1


def test_images_that_are_slow_to_decode_take_the_slow_lane_or_are_refused():
    grey = Image.new("L", (2000, 2000))
    photo = encoded(grey, "JPEG", progressive=True)
    last_scan = photo[photo.rindex(b"\xff\xda") : -2]
    slow, endless = (photo[:-2] + last_scan * count + photo[-2:] for count in (90, 1000))
    strips = encoded(grey, "TIFF", compression="jpeg", strip_size=16_000)
    assert strips.count(b"\xff\xda") > 100
    weighed = weigh("image", [photo, strips, slow, encoded(grey, "JPEG2000"), endless])
    assert [share > lanes.TURN for share in weighed.shares] == [False, False, True, True, False]
    assert "1,006 scans" in str(weighed.inputs.items[-1]) and weighed.inputs.items[1] == strips


@pytest.mark.parametrize("line", [b"\r\n", b"x" * 998 + b"\r\n"])
def test_what_precedes_a_forms_parts_is_limited(line, ranker):
    form = gzip.compress(line * (1_000_000 // len(line)))  # Read to its end, it would get a 400 for having no part.
    headers = {"Content-Type": "multipart/form-data; boundary=b", "Content-Encoding": "gzip"}
    max_bytes = 10_000_000 if len(line) == 2 else 50_000
    assert ask(ranker, [{"data": form, "headers": headers}], max_bytes=max_bytes)[0][0] == 413


def test_only_the_tokens_that_the_model_reads_count(text_ranker, monkeypatch):
    monkeypatch.setattr(costs, "MAX_REQUEST_TOKENS", 2 * text_ranker.scorer.max_tokens)
    article = "the film was good " * 500
    answers = ask(text_ranker, [{"json": {"inputs": [article] * count}} for count in (2, 3)])
    assert [status for status, _ in answers] == [200, 413]
