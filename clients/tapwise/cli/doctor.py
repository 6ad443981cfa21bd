"""`tapwise doctor`."""

import typer

from tapwise.cli import options, tables


def doctor(
    context: typer.Context,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    url: options.Url = None,
    token: options.Token = None,
    json: options.AsJson = False,
) -> None:
    """Check this installation.

    It lists the devices, compilers and services that it finds, and says what to install for the rest.

    Example: tapwise doctor --url http://127.0.0.1:8000
    """
    from tapwise.cli import diagnostics

    found = [
        *diagnostics.installed(),
        *diagnostics.storage(data_dir),
        *diagnostics.server(options.connect(context)),
    ]
    rows = ((each.name, "yes" if each.found else "no", each.detail) for each in found)
    options.say(context, [each._asdict() for each in found], tables.table(("WHAT", "FOUND", "DETAIL"), rows))
