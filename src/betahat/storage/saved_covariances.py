"""The covariance of one fit, and those of a stack, to plain data and back."""

from typing import Any

import numpy as np

from betahat.covariance.catalogue import estimator_from_plain
from betahat.covariance.covariance import Classical, Covariance, Remarks, classical
from betahat.covariance.covariances import Covariances, Wording, Wordings
from betahat.covariance.directions import Marked
from betahat.covariance.satterthwaite import SavedDegrees
from betahat.model.model import Model
from betahat.model.stack import Stack
from betahat.storage.plain import Plain, array_of, numbers_of, plain_numbers, require, texts_of


def plain_covariance(covariance: Covariance, model: Stack) -> Plain:
    """Its size depends on the number of coefficients alone."""
    degrees = covariance.satterthwaite
    return {
        "spec": covariance.spec.plain(),
        "label": covariance.label,
        "assumes": covariance.assumes,
        "notes": list(covariance.remarks.notes),
        "overall_f": plain_numbers(covariance.remarks.overall_f),
        **{name: plain_numbers(getattr(covariance, name)) for name in ("df", "meat", "noise", "blind", "lone")},
        "degrees": degrees and plain_numbers(degrees(model.directions)[0]),
    }


def covariance_in(plain: Plain, model: Model) -> Covariance:
    spec, rank = estimator_from_plain(plain["spec"]), model.dimensions
    if isinstance(spec, Classical) and model.knows_sigma:
        return classical(model)
    label, assumes, *notes = texts_of([plain["label"], plain["assumes"], *texts_of(plain["notes"])])
    df, overall_f, noise = (float(_finite_or_nan(plain[key])) for key in ("df", "overall_f", "noise"))
    meat: Any = (
        _finite_or_nan(plain["meat"], rank, rank)
        if isinstance(plain["meat"], list)
        else float(_finite_or_nan(plain["meat"]))
    )
    blind, lone = (
        None if plain[key] is None else array_of(plain[key], len(plain[key]), rank) for key in ("blind", "lone")
    )
    degrees = _saved_degrees(plain["degrees"], model)
    covariance = Covariance(
        spec,
        label,
        int(df) if df.is_integer() else df,
        meat,
        Remarks(tuple(notes), overall_f),
        assumes,
        noise,
        blind,
        lone,
        degrees,
    )
    require(not (covariance.classical and np.ndim(meat)), "a classical variance must be one number")
    return covariance


def _finite_or_nan(plain: Any, *shape: int) -> Any:
    values = numbers_of(plain, *shape)
    require(not np.isinf(values).any(), "the covariance is not finite")
    return values


def _saved_degrees(plain: Any, stack: Stack) -> SavedDegrees | None:
    return None if plain is None else SavedDegrees(stack.directions, numbers_of(plain, *stack.directions.shape[:2]))


def plain_covariances(found: Covariances, stack: Stack) -> Plain:
    return {
        "meat": plain_numbers(found.meat.ravel()),
        "df": found.df.tolist(),
        "noise": plain_numbers(np.broadcast_to(found.noise, found.meat.shape[:2]).ravel()),
        "wordings": [wording._asdict() for wording in found.wordings.distinct],
        "wording_of_group": found.wordings.of_group.tolist(),
        "blind": _plain_marked(found.blind),
        "lone": _plain_marked(found.lone),
        "degrees": found.degrees and plain_numbers(found.degrees(stack.directions).ravel()),
    }


def covariances_in(plain: Plain, stack: Stack) -> Covariances:
    groups, responses, side = stack.group_count, stack.response_count, stack.dimensions
    wordings = Wordings(
        list(map(_wording_of, plain["wordings"])), _positions(plain["wording_of_group"], groups, len(plain["wordings"]))
    )
    return Covariances(
        numbers_of(plain["meat"], groups, responses, side, side),
        array_of(plain["df"], groups, dtype=np.int64),
        wordings,
        numbers_of(plain["noise"], groups, responses),
        _marked_of(plain["blind"], stack),
        _marked_of(plain["lone"], stack),
        _saved_degrees(plain["degrees"], stack),
    )


def _wording_of(plain: Plain) -> Wording:
    label, assumes, refusal = texts_of([plain["label"], plain["assumes"], plain["refusal"]])
    return Wording(label, assumes, texts_of(plain["notes"]), refusal)


def _positions(plain: Any, length: int, limit: int) -> Any:
    positions = array_of(plain, length, dtype=np.int32)
    require(((positions >= 0) & (positions < limit)).all(), "the covariances are wrong")
    return positions


def _plain_marked(marked: Marked | None) -> Plain | None:
    return {"vectors": marked.vectors.tolist(), "groups": marked.groups.tolist()} if marked else None


def _marked_of(plain: Plain | None, stack: Stack) -> Marked | None:
    if plain is None:
        return None
    count = len(plain["groups"])
    return Marked(
        array_of(plain["vectors"], count, stack.dimensions), _positions(plain["groups"], count, stack.group_count)
    )
