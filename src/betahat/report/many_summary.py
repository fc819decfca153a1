"""The summary of many fits."""

from betahat.inference.many import ManyEstimates
from betahat.support.errors import counted
from betahat.support.frames import Caption, DataFrame, captioned
from betahat.support.markup.document import Bullets, Document, Element, Heading, Paragraph, Tabular, key_text, number

#: It shows this many fits from each end, and this many terms.
_SHOWN_FITS, _SHOWN_TERMS = 5, 12


def many_tidy(fits: ManyEstimates, level: float) -> DataFrame:
    caption = Caption(f"Coefficients for {counted(len(fits), fits.noun)}", [f"Intervals are {100 * level:g}%."])
    return captioned(fits.table(fits.tidy_columns(level)), caption)


def many_glance(fits: ManyEstimates) -> DataFrame:
    return captioned(fits.table(fits.glance_columns()), Caption(f"The fits of {counted(len(fits), fits.noun)}"))


def many_summary(fits: ManyEstimates) -> Document:
    count, keys, arrays, formula = len(fits), fits.key_columns(), fits.arrays, fits.design.formula.text
    shown = range(count) if count <= 4 * _SHOWN_FITS else [*range(_SHOWN_FITS), *range(count - _SHOWN_FITS, count)]
    terms = fits.names[:_SHOWN_TERMS]
    rows = [
        [
            key_text(tuple(key[k] for key in keys.values())),
            f"{arrays.nobs[k]:,}",
            number(arrays.r2[k], 3),
            *(number(value) for value in arrays.coef[k, :_SHOWN_TERMS]),
        ]
        for k in shown
    ]
    if len(rows) < count:
        rows.insert(_SHOWN_FITS, [f"({count - len(rows):,} more)", *[""] * (2 + len(terms))])
    formula = formula if len(formula) <= 200 else formula[:200] + " ..."
    elements: list[Element] = [
        Heading(f"Least squares for {counted(count, fits.noun)}: {formula}"),
        Tabular([", ".join(keys), "nobs", "R²", *terms], rows),
    ]
    if len(terms) < len(fits.names):
        elements.append(Paragraph(f"These are the first {len(terms)} of {len(fits.names):,} coefficients."))
    if notes := fits.notes:
        elements.append(Bullets(notes))
    return Document(
        [*elements, Paragraph("tidy() has every coefficient with its error, and fits[key] one fit in full.")]
    )
