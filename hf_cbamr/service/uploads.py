"""Receive bodies within a limit on all bytes in memory, whether they are still arriving or wait for the model."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

from aiohttp import BodyPartReader, MultipartReader, StreamReader, web
from aiohttp.http import HttpProcessingError

from .refusals import RefusedError

MAX_HELD_BYTES = 256_000_000
MAX_SILENT_SECONDS = 20
# When memory is short, an upload that has taken this long gives way to a newer one.
SLOW_SECONDS = 5
# Small requests may go over the limits on what waits by this share, so that large ones cannot lock them out.
RESERVE = 0.25
_SMALL_BYTES = 1_000_000
_CHUNK_BYTES = 2**16
_LINES_PER_PART = 16


class Uploads:
    """The bodies of all requests that have no answer yet."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self.arriving: set[Upload] = set()
        self._capacity = max(MAX_HELD_BYTES, 2 * max_bytes)

    @contextmanager
    def hold(self, request: web.Request) -> Iterator["Upload"]:
        upload = Upload(request, self)
        try:
            yield upload
        finally:
            upload.release()

    def make_room(self, upload: "Upload") -> None:
        """Refuse slow uploads, the largest first, or else this one."""
        capacity = self._capacity
        if upload.size <= _SMALL_BYTES:
            capacity += int(RESERVE * capacity)
        refusal = "Too many bytes are waiting. Try again."
        while self.held_bytes > capacity:
            slow = [other for other in self.arriving if other is not upload and other.size and other.is_slow]
            if not slow:
                raise RefusedError(503, refusal)
            max(slow, key=lambda other: other.size).interrupt(RefusedError(503, refusal))

    @property
    def is_full(self) -> bool:
        """Whether even a small request would be refused."""
        releasable = sum(upload.size for upload in self.arriving if upload.is_slow)
        return self.held_bytes - releasable + min(_SMALL_BYTES, self.max_bytes) > (1 + RESERVE) * self._capacity


class Upload:
    """One request's body. `size` counts its bytes after decompression."""

    def __init__(self, request: web.Request, uploads: Uploads) -> None:
        self.size = 0
        self._request = request
        self._uploads = uploads
        self._start = time.monotonic()
        self._timer = asyncio.timeout(MAX_SILENT_SECONDS)
        self._interruption: RefusedError | None = None
        # Here, a refusal frees them at once. Its traceback would keep local variables alive.
        self._chunks: list[bytes] = []
        self._parts: list[tuple[BodyPartReader, bytes]] = []

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self._start >= SLOW_SECONDS

    async def read(self) -> bytes:
        async with self._receiving():
            async for chunk in self._request.content.iter_any():
                self._count_progress()
                self._chunks.append(chunk)
        return self._take_chunks()

    async def read_form(self, max_parts: int) -> list[tuple[BodyPartReader, bytes]]:
        """Each part with its content."""
        stream = _CountedLines(self._request.content, self._count_progress, _LINES_PER_PART * max_parts)
        async with self._receiving():
            try:
                async for part in MultipartReader(self._request.headers, cast(StreamReader, stream)):
                    if not isinstance(part, BodyPartReader):
                        raise ValueError("a form lies inside it")
                    if len(self._parts) == max_parts:
                        raise RefusedError(413, f"The form has over {max_parts:,} parts.")
                    self._parts.append((part, await self._read_part(part)))
            except (ValueError, AssertionError, RuntimeError) as error:
                raise RefusedError(400, f"The form cannot be read: {error}.") from None
        return self._parts

    def interrupt(self, refusal: RefusedError) -> None:
        """End an upload that is still arriving, from outside its own task."""
        self._interruption = refusal
        self.release()
        if not self._timer.expired():
            self._timer.reschedule(asyncio.get_running_loop().time())

    def release(self) -> None:
        self._uploads.held_bytes -= self.size
        self.size = 0
        self._chunks.clear()
        self._parts.clear()

    async def _read_part(self, part: BodyPartReader) -> bytes:
        while not part.at_eof():
            self._chunks.append(await part.read_chunk(_CHUNK_BYTES))
            self._count_progress()
        return bytes(part.decode(self._take_chunks()))

    def _take_chunks(self) -> bytes:
        content = b"".join(self._chunks)
        self._chunks.clear()
        return content

    @asynccontextmanager
    async def _receiving(self) -> AsyncIterator[None]:
        self._refuse_too_large(self._request.content_length or 0)
        self._uploads.arriving.add(self)
        try:
            async with self._timer:
                yield
        except TimeoutError:
            silence = RefusedError(408, f"No more of the body has arrived for {MAX_SILENT_SECONDS} seconds.")
            raise self._interruption or silence from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise RefusedError(400, "The body is damaged, or is not compressed as its Content-Encoding says.") from None
        finally:
            self._uploads.arriving.discard(self)

    def _count_progress(self) -> None:
        if self._interruption:
            raise self._interruption
        received = self._request.content.total_bytes
        self._refuse_too_large(received)
        self._uploads.held_bytes += received - self.size
        self.size = received
        self._uploads.make_room(self)
        self._timer.reschedule(asyncio.get_running_loop().time() + MAX_SILENT_SECONDS)

    def _refuse_too_large(self, size: int) -> None:
        if size > self._uploads.max_bytes:
            raise RefusedError(413, f"The request is over the limit of {self._uploads.max_bytes:,} bytes.")


class _CountedLines:
    """A form's stream. aiohttp reads what lies outside the parts' contents line by line, with no limit of its own."""

    def __init__(self, stream: StreamReader, count_progress: Callable[[], None], max_lines: int) -> None:
        self._stream = stream
        self._count_progress = count_progress
        self._lines_left = max_lines

    async def readline(self, **options: Any) -> bytes:
        line = await self._stream.readline(**options)
        self._count_progress()
        self._lines_left -= 1
        if self._lines_left < 0:
            raise RefusedError(413, "The form has too many lines outside its parts' contents.")
        return line

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
