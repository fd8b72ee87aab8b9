"""Everything that this project raises on purpose descends from `TunerError`."""


class TunerError(Exception):
    """The root of the tree. The message is one line, fit to show to a user."""


class InvalidInputError(TunerError, ValueError):
    """A name, number or file was refused, and nothing changed."""


class KeyConflictError(TunerError):
    """The key was already answered for different requests."""


class DeniedError(TunerError):
    """The token is missing or wrong, or is not the admin's."""


class NotFoundError(TunerError):
    """There is no such workload or key."""


class UnavailableError(TunerError):
    """The service or its database did not answer. The call may or may not have taken effect."""


class LostRankError(TunerError):
    """Other ranks may be switching to a table that this one never received. Going on could hang the job."""


class BadReplyError(TunerError):
    """Something answered, but not as the API says it must. Do not act on it."""
