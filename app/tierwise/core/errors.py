"""The exception hierarchy.

TierwiseError
├── UsageError             an invalid configuration, file or argument
├── StoreUnavailableError  the database is unreachable
├── InvalidResponseError   an upstream's response cannot be parsed, or reports an error
└── RequestError           a client's request is rejected
    └── UnsupportedFeatureError
"""


class TierwiseError(Exception):
    """An error whose message is safe to show to the user."""

    exit_status = 1


class UsageError(TierwiseError):
    exit_status = 2


class StoreUnavailableError(TierwiseError):
    pass


class InvalidResponseError(TierwiseError):
    """`status` and `code` are the client's. A retry cannot succeed if `is_permanent`."""

    def __init__(
        self,
        message: str,
        status: int = 502,
        *,
        code: str | None = None,
        is_permanent: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.is_permanent = is_permanent


class RequestError(TierwiseError):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers or {}


class UnsupportedFeatureError(RequestError):
    """The request uses a feature that one upstream lacks; another tier may have it."""
