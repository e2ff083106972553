"""Where the command's words go. Users' text is never read as markup."""

from rich.console import Console

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def warn(message: str) -> None:
    """Always one line."""
    stderr.print("permutile:", *(line.strip() for line in message.strip().splitlines()), soft_wrap=True)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
