"""How a subcommand gives up."""

from aiodefer._errors import AiodeferError


class CommandError(AiodeferError):
    """A command could not do what it was asked."""
