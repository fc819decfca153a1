"""Small results, such as a test or an estimate, that read well and stay the tuples or dataclasses that they are."""

from typing import Any, TypeVar

from betahat.support.markup.caption import Caption

Record = TypeVar("Record")


def readable(kind: type[Record]) -> type[Record]:
    """Decorates a NamedTuple or a dataclass.

    Its title is its `name`, if it has one, or else the name of its class. Its `note` or `notes` follow the numbers.
    """
    for name, method in ("__repr__", _as_text), ("_repr_html_", _as_html):
        setattr(kind, name, method)
    return kind


def _parts(record: Any) -> tuple[dict[str, list[Any]], Caption]:
    fields = {name: getattr(record, name) for name in record.__match_args__}
    title = fields.pop("name", type(record).__name__)
    notes = [fields.pop("note", ""), *fields.pop("notes", ())]
    columns = {name: [value] for name, value in fields.items() if value is not None}
    return columns, Caption(title, [note for note in notes if note])


def _as_text(record: Any) -> str:
    """One line for the numbers, so that a list of records reads well too."""
    from betahat.support.markup.table_cells import column_cells
    from betahat.support.markup.terminal import printable, wrapped

    columns, caption = _parts(record)
    numbers = {name: column_cells(name, values, columns.get("se"))[0] for name, values in columns.items()}
    line = ", ".join(f"{name} {cell.replace(', ', ' and ')}" for name, cell in numbers.items())
    return "\n".join([printable(f"{caption.title}: {line}"), *map(wrapped, caption.notes)])


def _as_html(record: Any) -> str:
    from betahat.support.markup.table_cells import table_document

    return table_document(*_parts(record)).html()
