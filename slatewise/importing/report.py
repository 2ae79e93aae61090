"""What an import understood, wrote and left out."""

from dataclasses import dataclass, field

from slatewise.features.units import UNITS_BY_FIELD
from slatewise.importing.layout import ONLY, Layout

BAD_ROWS_SHOWN = 20


@dataclass
class ImportReport:
    items: int = 0
    watches: int = 0
    #: Rows that `only` passed over.
    filtered: int = 0
    bad_rows: int = 0
    #: The file, line and cause of the first bad rows.
    bad_row_examples: list[str] = field(default_factory=list)
    #: How each table was read, in lines for a person.
    understood: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def describe(layout: Layout) -> list[str]:
    lines = [f"{layout.table.path}: {layout.table.description}"]
    for name, columns in layout.columns.items():
        detail = ""
        if name.startswith(ONLY):
            name, detail = "only", f" = {' or '.join(layout.only[name.removeprefix(ONLY)])}"
        elif name in layout.units:
            detail = f", in {layout.units[name]}"
        elif name in layout.separators:
            detail = f", split on {layout.separators[name]!r}"
        elif name in UNITS_BY_FIELD and name.endswith("_s"):
            detail = f", taken as seconds (or give --unit {name}=ms)"
        lines.append(f"  {name:<11} <- {' + '.join(columns)}{detail}")
    used = {column for columns in layout.columns.values() for column in columns}
    if unused := [column for column in layout.table.columns if column and column not in used]:
        lines.append(f"  not used: {', '.join(unused)}")
    if layout.kind == "watch" and not layout.columns.keys() & {"watch_s", "consumed"}:
        lines.append("  no watch time, so every row is a consumed watch (or give --map watch_s=COLUMN)")
    if layout.kind == "item":
        absent = [name for name in ("creator_id", "topics", "duration_s") if name not in layout.columns]
        lines += [f"  no {name} (or give --map {name}=COLUMN)" for name in absent]
    return lines
