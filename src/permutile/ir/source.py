"""Messages that point at the user's source."""

import linecache

from permutile.ir.nodes import Location


def located(location: Location | None, message: str) -> str:
    """The message, followed by the file, the line and its text as a traceback would show them."""
    if location is None:
        return message
    place = f'{message}\n  File "{location.file}", line {location.line}'
    text = linecache.getline(location.file, location.line).strip()
    return f"{place}\n    {text}" if text else place
