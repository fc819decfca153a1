"""Results with a row for each row of the data, gathered from the batches into what the user gets."""

from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.inference.estimates import Estimates
from betahat.inference.prediction import OUTPUTS, Asked, Predictor, all_predictions, of_fitted_rows, prepare
from betahat.model.model import Model
from betahat.model.rows import Rows, scan_rows
from betahat.sources.base import Source, plain_values
from betahat.sources.distributed import DistributedSource
from betahat.support.arrays import Array
from betahat.support.errors import UsageError
from betahat.support.frames import DataFrame, make_table

if TYPE_CHECKING:
    from betahat.inference.many import ManyEstimates


def predictor_of(fits: "Estimates | ManyEstimates", new: Any, asked: Asked) -> tuple[Predictor, Source]:
    if isinstance(fits, Estimates):
        return prepare(fits, new, asked)
    from betahat.inference.slate_fits import SlateFits
    from betahat.inference.slate_rows import prepare_many

    if not isinstance(fits, SlateFits):
        raise UsageError(
            "Windows overlap, so no one of them predicts a new row. Use predicted, or fits[row].predict()."
        )
    return prepare_many(fits, new, asked)


def predict(fits: "Estimates | ManyEstimates", new: Any, asked: Asked) -> Any:
    predictor, source = predictor_of(fits, new, asked)
    if isinstance(source, DistributedSource):
        return source.mapped(predictor.columns, predictor.values, predictor.outputs, predictor.batch_rows)
    values = all_predictions(predictor, source)
    if not predictor.interval:
        return values[0] if len(values) == 1 else values.T
    pandas = fits.origin.pandas or source.gives_pandas
    return make_table(dict(zip(predictor.outputs, values, strict=True)), pandas=pandas, index=source.index)


def predict_fitted(fit: Estimates, asked: Asked) -> Any:
    values = of_fitted_rows(fit, asked)
    return fit.table(dict(zip(OUTPUTS, values, strict=True)), indexed=True) if asked.interval else values[0]


def augment(fit: Estimates) -> DataFrame:
    names = fit.model.design.names

    def columns(rows: Rows[Model]) -> list[Array]:
        return [*(plain_values(rows.batch[name]) for name in names), rows.fitted, rows.resid]

    whole = map(np.concatenate, zip(*scan_rows(fit.model, fit.rows(), columns), strict=True))
    added = [f".{name}" if name in names else name for name in ("fitted", "resid")]
    return fit.table(dict(zip([*names, *added], whole, strict=True)), indexed=True)
