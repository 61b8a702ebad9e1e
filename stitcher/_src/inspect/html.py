"""Tables for Jupyter. Every piece of text goes through `_tag`, which escapes it."""

from collections.abc import Mapping, Sequence
from html import escape

from stitcher._src.inspect.summary import COLUMNS, TEXT_COLUMNS, Summary

# Inline and without colours, so that it suits light and dark themes and survives HTML sanitizers.
_CELL = "padding:0.15em 1.2em 0.15em 0;white-space:nowrap;text-align:"


def of_summary(kind: str, summary: Summary, more: Mapping[str, str] | None = None) -> str:
    title = f"{kind} in {summary.path or 'RAM'}"
    facts = {**summary.facts(), **(more or {})}
    return card(title, facts, COLUMNS, summary.rows(), TEXT_COLUMNS)


def card(
    title: str,
    facts: Mapping[str, str],
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    text_columns: int,
) -> str:
    """A title, named facts, and a table whose first columns are text and the rest numbers."""

    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if i < text_columns else "right" for i in range(len(cells)))
        inner = (_tag(tag, cell, _CELL + side) for cell, side in zip(cells, sides, strict=True))
        return f"<tr>{''.join(inner)}</tr>"

    pairs = (
        f"<tr>{_tag('th', name, _CELL + 'left')}{_tag('td', value, _CELL + 'left')}</tr>"
        for name, value in facts.items()
    )
    parts = [_tag("p", title, "font-weight:bold"), f"<table>{''.join(pairs)}</table>"]
    if rows:
        body = "".join(row("td", cells) for cells in rows)
        parts.append(f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>")
    # Jupyter would read text between dollar signs as LaTeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _tag(name: str, text: str, style: str) -> str:
    return f'<{name} style="{style}">{escape(text)}</{name}>'
