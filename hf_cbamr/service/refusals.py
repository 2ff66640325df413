"""Why a request gets no predictions, and the answer that says so."""

from aiohttp import web

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def for_failure(cls, error: Exception) -> "RefusedError":
        """The error's own words may hold another client's input, so only its type is told."""
        return cls(500, f"The server failed with {type(error).__name__}. Its output has the details.")

    def response(self) -> web.Response:
        return web.json_response({"error": str(self)}, status=self.status, headers=_HEADERS.get(self.status))
