"""The exception for invalid user input, as opposed to a programming error."""


class UserError(Exception):
    """An invalid file, flag or setting. The CLI prints the message without a traceback.

    The message names the file or flag, the cause and the fix.
    """

    def __init__(self, message: str) -> None:
        # A DataLoader re-raises a worker's exception with the worker's traceback prepended to
        # the message. Keep only the original message.
        original_message = message.rpartition(f"{__name__}.UserError: ")[2]
        super().__init__(original_message.rstrip())


def require(condition: object, message: str) -> None:
    """Raise a `UserError` with `message` if `condition` is false."""
    if not condition:
        raise UserError(message)
