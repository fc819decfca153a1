"""Blocks as an HTML fragment."""

from collections.abc import Sequence
from html import escape

from betahat.report.document import Block, Bullets, Grid, Heading


def _row(cells: Sequence[str], tag: str) -> str:
    sides = ["left", *["right"] * (len(cells) - 1)]
    inner = (
        f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
        for cell, side in zip(cells, sides, strict=True)
    )
    return f"<tr>{''.join(inner)}</tr>"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h4>{escape(block.text)}</h4>"
    if isinstance(block, Grid):
        body = "".join(_row(row, "td") for row in block.rows)
        return f"<table><thead>{_row(block.header, 'th')}</thead><tbody>{body}</tbody></table>"
    if isinstance(block, Bullets):
        return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in block.items)}</ul>"
    return f"<p>{escape(block.text)}</p>"


def as_html(blocks: Sequence[Block]) -> str:
    # The classes stop a notebook's MathJax from reading a user's dollar signs as mathematics.
    return '<div class="betahat tex2jax_ignore mathjax_ignore">' + "\n".join(map(_block, blocks)) + "</div>"
