"""The one error that a user can act on."""


class UserError(Exception):
    """A mistake in the input. The message names the file or key, the cause and the next step."""
