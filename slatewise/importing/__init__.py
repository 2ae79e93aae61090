"""Tables of watches and items, as people export them, to a recording. See docs/import.md."""

from slatewise.importing.importer import import_tables
from slatewise.importing.report import ImportReport

__all__ = ["ImportReport", "import_tables"]
