"""Puna's exceptions. The message is for a person; `status` is for HTTP.

PunaError             500  something broke that the caller cannot fix
├── BadRequestError   400
│   ├── TemplateError        a template is invalid, or failed on this conversation
│   ├── PromptTooLongError   a prompt does not fit, and may not be cut
│   └── ModelFileError       a weights file or a checkpoint cannot be used
├── WorkerDiedError   500  a child process ended while it had work
├── PrivateError      500  its message may quote a prompt or a reply, so it is not logged
├── NotFoundError     404
├── TooLargeError     413
├── ClientLeftError   499  as in nginx; only the log and the metrics see it
├── UpstreamError     502  a hub or registry failed
└── BusyError         503  the queue is full, or a model is backing off after crashes

They cross process boundaries by pickle, so each takes its message as its only argument.
"""


class PunaError(Exception):
    status = 500


class BadRequestError(PunaError):
    status = 400


class TemplateError(BadRequestError):
    pass


class PromptTooLongError(BadRequestError):
    """Only the front raises this, so it can have arguments of its own."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"the prompt has {tokens} tokens, which exceeds the context length "
            f"(num_ctx) of {limit}, and truncate is false"
        )
        self.tokens, self.limit = tokens, limit


class ModelFileError(BadRequestError):
    pass


class WorkerDiedError(PunaError):
    pass


class PrivateError(PunaError):
    pass


class NotFoundError(PunaError):
    status = 404


class TooLargeError(PunaError):
    status = 413


class ClientLeftError(PunaError):
    status = 499


class UpstreamError(PunaError):
    status = 502


class BusyError(PunaError):
    status = 503

    def __init__(self, message: str, *, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # This is in seconds, as the Retry-After header is.
