"""The commands. These modules import only typer at the top, so that --help answers at once."""
