import typer

from support.fuzz.command import main

typer.run(main)
