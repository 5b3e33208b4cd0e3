"""A web page that shows what is late, stuck or failing, and lets an operator mend it."""

from aiodefer._errors import missing_extra as _missing_extra

try:
    import jinja2 as _jinja2  # noqa: F401
    import starlette as _starlette  # noqa: F401
except ImportError as error:
    raise _missing_extra("aiodefer.dashboard", "Starlette and Jinja2", "dashboard") from error

from ._app import dashboard

__all__ = ["dashboard"]
