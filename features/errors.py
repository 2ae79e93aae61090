"""Errors, each named for what happens next."""


class SlatewiseError(Exception):
    """The root of every error Slatewise raises on purpose. The command line prints it and exits 1."""


class DeadLetterError(SlatewiseError):
    """One record cannot be used: it is set aside with this reason, and its neighbours go on."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        #: One of a few fixed words, fit for a metric label.
        self.kind = kind
        #: The record in Slatewise's own field names, where a mapping got that far.
        self.fields: dict[str, object] | None = None


class RewindError(SlatewiseError):
    """Work since the last checkpoint cannot be trusted: discard it, and read those records again."""
