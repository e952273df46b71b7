"""The errors that the router returns to a client, and those that it reads from a replica."""

import math

# By HTTP status: `error.type` for OpenAI's clients, and for Anthropic's.
ERROR_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "not_found_error"),
    405: ("MethodNotAllowedError", "invalid_request_error"),
    408: ("RequestTimeoutError", "timeout_error"),
    409: ("ConflictError", "invalid_request_error"),
    413: ("RequestTooLargeError", "request_too_large"),
    429: ("RateLimitError", "rate_limit_error"),
    500: ("InternalServerError", "api_error"),
    502: ("BadGatewayError", "api_error"),
    503: ("ServiceUnavailableError", "overloaded_error"),
}

# vLLM's Messages errors have no `code`. The lowest status of each type wins.
_STATUS_BY_ANTHROPIC_TYPE = {types[1]: status for status, types in reversed(ERROR_TYPES.items())}


def get_error_status(error: object) -> int:
    """Returns the HTTP status that a replica's `error` field stands for."""
    if not isinstance(error, dict):
        return 500
    code = error.get("code")
    if isinstance(code, int) and 400 <= code < 600:
        return code
    return _STATUS_BY_ANTHROPIC_TYPE.get(str(error.get("type")), 500)


class LocalReplyError(Exception):
    """Ends a request. The client sees the message, so it must not name a replica or a secret."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, retry_after: float = 0.0
    ) -> None:
        super().__init__(message)
        self.status = status
        self.openai_type, self.anthropic_type = ERROR_TYPES[status]
        self.headers = {"Retry-After": str(math.ceil(retry_after))} if retry_after else {}
        self._param = param

    def to_openai(self) -> dict[str, object]:
        detail = {"message": str(self), "type": self.openai_type, "param": self._param}
        return {"error": detail | {"code": self.status}}


class UnavailableError(LocalReplyError):
    def __init__(self, message: str = "No replica that can serve this request is up.") -> None:
        super().__init__(503, message, retry_after=1)


class InvalidApiKeyError(LocalReplyError):
    def __init__(self) -> None:
        super().__init__(401, "The API key is missing or wrong.")


class ModelNotFoundError(LocalReplyError):
    def __init__(self, name: str) -> None:
        super().__init__(404, f"The model `{name[:200]}` does not exist.", param="model")
