"""The model file: versioned JSON that holds the formula, its state and the moments, and no rows."""

import hashlib
import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from betahat import __version__
from betahat.absorb.within import AbsorbedModel, Effects, WithinDesign, key_columns, slopes_coding
from betahat.arrays import Array
from betahat.atomic import as_path, replacing
from betahat.binding import array_formula
from betahat.covariance import Covariance, covariance_from_plain
from betahat.design.coding import coding_of
from betahat.design.design import Design, Roles, columns_used
from betahat.errors import BetahatError, DataError, quoted
from betahat.estimates import Estimates, Origin
from betahat.formula.functions import columns_in
from betahat.formula.syntax import render
from betahat.formula.terms import expand, read
from betahat.kernels.double import Doubles
from betahat.kernels.eliminate import REPORTED
from betahat.keyed import Keys
from betahat.model import Model, solve_coded
from betahat.moments import Layout, Levels, Moments, Tally
from betahat.solution import Solution
from betahat.sources.base import KIND_WORDS

FORMAT, VERSION = "betahat model", 1
Plain = dict[str, Any]
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}


def write(fit: Estimates, path: Any) -> None:
    model = fit.model
    content = {
        "design": _plain_design(model.design),
        "moments": _plain_moments(model.moments),
        "solution": {"rows": _plain_doubles(model.solution.rows), "report": model.solution.report.tolist()}
        if model.refined
        else None,
        "absorbed": _plain_absorbed(model) if isinstance(model, AbsorbedModel) else None,
        "covariance": _with_words(fit.covariance.as_plain()),
        "origin": fit.origin._asdict(),
    }
    heading = {"format": FORMAT, "version": VERSION, "written_by": __version__, "sha256": _digest(content)}
    lines = (
        f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in {**heading, **content}.items()
    )
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_file(path: Any) -> tuple[Model, Covariance, Origin]:
    name = as_path(path)
    try:
        with open(name, "rb") as file:
            start = file.read(4096)
            # So that a large data file, given by mistake, is not read whole.
            content = json.loads(start + file.read()) if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else {}
    except OSError as error:
        raise DataError(f"Cannot read the model {quoted(name)}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError):
        raise _damaged(name, "it is not complete JSON") from None
    if content.pop("format", None) != FORMAT:
        raise DataError(f"{quoted(name)} is not a betahat model. Make one with fit.save(path) or --save.")
    version, _, digest = (content.pop(key, None) for key in ("version", "written_by", "sha256"))
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"{quoted(name)} has format version {version}, which is newer than this betahat reads. Upgrade betahat."
        )
    try:
        _require(version == VERSION, "its version is not known")
        _require(digest == _digest(content), "its checksum does not match")
        with np.errstate(all="ignore"):
            return _restored(content)
    except (
        BetahatError,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise _damaged(
            name, str(error) if type(error) is ValueError else f"a part is wrong ({quoted(error)})"
        ) from error


def _damaged(name: str, cause: str) -> DataError:
    return DataError(f"The model {quoted(name)} is damaged: {cause}. Copy it again, or refit and save it.")


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _digest(content: Plain) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _with_words(value: Any) -> Any:
    """Strict JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _with_words(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_words(item) for item in value]
    return {"float": repr(float(value))} if isinstance(value, float) and not math.isfinite(value) else value


def _without_words(value: Any) -> Any:
    if isinstance(value, dict):
        return _NOT_FINITE[value["float"]] if "float" in value else {k: _without_words(v) for k, v in value.items()}
    return [_without_words(item) for item in value] if isinstance(value, list) else value


def _array(values: Any, *shape: int, dtype: type = np.float64) -> Array:
    array: Array = np.array(values, dtype).reshape(shape)
    _require(np.isfinite(array).all(), "a number is not finite")
    return array


def _texts(values: Any) -> tuple[str, ...]:
    _require(isinstance(values, list) and all(isinstance(value, str) for value in values), "a name is not text")
    return tuple(values)


def _plain_doubles(numbers: Doubles) -> Plain:
    return {"hi": numbers.hi.ravel().tolist(), "lo": numbers.lo.ravel().tolist()}


def _doubles(plain: Plain, *shape: int) -> Doubles:
    return Doubles(_array(plain["hi"], *shape), _array(plain["lo"], *shape))


def _plain_design(design: Design) -> Plain:
    formula, arrays = design.formula, None
    if formula.arrays:
        names, ones, positional = formula.arrays
        responses = columns_in(*formula.responses)
        arrays = {
            "x": names,
            "y": responses,
            "intercept": formula.intercept,
            "ones": ones,
            "positional": positional,
        }
    parts = {"formula": formula.text, "dot": formula.dot, "arrays": arrays}
    return {**parts, **asdict(design.roles), "kinds": design.kinds, "state": design.state}


def _design(plain: Plain) -> Design:
    if arrays := plain["arrays"]:
        sides = _texts(arrays["x"]), _texts(arrays["y"])
        formula = array_formula(*sides, bool(arrays["intercept"]), arrays["ones"], bool(arrays["positional"]))
    else:
        formula = expand(read(*_texts([plain["formula"]])), _texts(plain["dot"]))
    roles = Roles(plain["weights"], plain["freq"], plain["offset"], _texts(plain["required"]), plain["missing"])
    kinds = [plain["kinds"][name] for name in columns_used(formula, roles)]
    _require(len(formula.responses) == 1 and set(kinds) <= set(KIND_WORDS), "its columns are wrong")
    design = Design(formula, roles, kinds)
    state = {
        render(call): _array(plain["state"][render(call)], len(basis.given)).tolist()
        for call, basis in design.bases.items()
    }
    for call, basis in design.bases.items():
        _require(basis.accepts(state[render(call)]), "the state of a transform is wrong")
    return design.with_state(state)


def _plain_moments(moments: Moments) -> Plain:
    return {
        **asdict(moments.tally),
        "levels": [{"values": each.values, "declared": bool(each.declared)} for each in moments.levels],
        "shift": moments.shift.tolist(),
        "exponent": None if moments.exponent is None else moments.exponent.tolist(),
        "noise": moments.noise.tolist(),
        "tables": [_plain_doubles(moments.tables[pair]) for pair in moments.layout.axes],
    }


def _level(value: Any) -> Any:
    _require(isinstance(value, str | int | float), "a level is wrong")
    return value


def _levels(plain: Plain) -> Levels:
    values = tuple(map(_level, plain["values"]))
    _require(0 < len(set(values)) == len(values), "the levels are wrong")
    return Levels(values, values if plain["declared"] else ())


def _exponent(plain: Any, side: int) -> Array | None:
    exponent = None if plain is None else _array(plain, side + 1, dtype=np.int64)
    _require(exponent is None or np.abs(exponent).max() < 1024, "its scales are wrong")
    return exponent


def _moments(plain: Plain, layout: Layout, levels: tuple[Levels, ...]) -> Moments:
    side = len(layout.blocks[0].columns)
    counts = [plain["rows"], plain["used"], plain["nobs"], *plain["dropped"].values()]
    _require(
        all(type(count) is int and 0 < count < 2**80 for count in counts),
        "a count is wrong",
    )
    _require(counts[0] == counts[1] + sum(counts[3:]), "its counts of rows disagree")
    tables = {
        pair: _doubles(table, *(len(levels[f].values) for f in axes), *(len(layout.blocks[b].columns) for b in pair))
        for (pair, axes), table in zip(layout.axes.items(), plain["tables"], strict=True)
    }
    exponent = _exponent(plain["exponent"], side)
    _require(tables[0, 0].hi[0, 0] > 0, "its sums are wrong")
    tally = Tally(counts[0], counts[1], counts[2], float(_array(plain["log_weights"])), plain["dropped"])
    return Moments(
        layout, tables, levels, _array(plain["shift"], side), exponent, _array(plain["noise"], side, 3), tally
    )


def _plain_absorbed(model: AbsorbedModel) -> Plain:
    effects, null = model.design.effects, model.design.effects.null_vector()
    factors = [
        {
            "keys": [
                {
                    "type": _type_of(column),
                    "values": (column.view(np.int64) if column.dtype.kind == "M" else column).tolist(),
                }
                for column in keys.columns
            ],
            "effects": _plain_doubles(values),
            "null": null and null[f].tolist(),
        }
        for f, (keys, values) in enumerate(zip(effects.keys, effects.values, strict=True))
    ]
    arrays = {
        "centres": effects.centres,
        "exponent": effects.exponent,
        "totals": effects.totals,
        "noise": model.design.noise,
    }
    lists = {name: None if array is None else array.tolist() for name, array in arrays.items()}
    return {
        "factors": factors,
        "set_counts": effects.set_counts,
        "overall_squares": model.overall_squares,
        **lists,
    }


def _type_of(column: Array) -> str:
    return "text" if column.dtype == object else column.dtype.name


def _key_column(plain: Plain) -> Array:
    values, kind = plain["values"], plain["type"]
    if kind == "text":
        return np.fromiter(map(_level, values), object, len(values))
    dtype = np.dtype(_texts([kind])[0])
    _require(dtype.kind in "fiubM", "the absorbed levels are wrong")
    return _array(values, len(values), dtype=np.int64 if dtype.kind == "M" else dtype.type).astype(dtype)


def _absorbed(plain: Plain, design: Design, levels: tuple[Levels, ...], moments_plain: Plain) -> AbsorbedModel:
    side, factors = slopes_coding(design, levels).width + 1, plain["factors"]
    keys = [Keys(tuple(map(_key_column, factor["keys"]))) for factor in factors]
    shapes = [[len(column) for column in each.columns] for each in keys]
    _require(
        shapes == [[len(k) or -1] * len(names) for k, names in zip(keys, key_columns(design), strict=True)],
        "the absorbed levels are wrong",
    )
    effects = Effects(
        keys,
        [_doubles(factor["effects"], side, len(each)) for factor, each in zip(factors, keys, strict=True)],
        _array(plain["centres"], side),
        _exponent(plain["exponent"], len(design.layout.blocks[0].columns)),
        _array(plain["set_counts"], len(keys), len(keys), dtype=np.int64).tolist(),
        _array(plain["totals"], len(keys[0])) if len(keys) == 1 else None,
        [_array(factor["null"], len(each)) for factor, each in zip(factors, keys, strict=True)]
        if len(keys) > 1
        else None,
    )
    within = WithinDesign(design, levels, effects, _array(plain["noise"], side + 1, 3))
    return AbsorbedModel.of(
        within,
        _moments(moments_plain, Layout.dense(side + 1), levels),
        float(_array(plain["overall_squares"])),
    )


def _model(content: Plain) -> Model:
    design, levels = _design(content["design"]), tuple(map(_levels, content["moments"]["levels"]))
    _require(len(levels) == len(design.factors), "the levels are wrong")
    design.refuse_too_wide(levels)
    if design.formula.absorbed:
        return _absorbed(content["absorbed"], design, levels, content["moments"])
    moments, coding = _moments(content["moments"], design.layout, levels), coding_of(design, levels)
    solution, side = solve_coded(coding, moments), coding.width + 1
    if kept := content["solution"]:
        solution = Solution(
            _doubles(kept["rows"], side, side),
            _array(kept["report"], REPORTED, side),
            side - 1,
            solution.exponent,
        )
    return Model(design, moments, coding, solution, bool(kept))


def _restored(content: Plain) -> tuple[Model, Covariance, Origin]:
    model, origin = _model(content), content["origin"]
    _require(
        np.isfinite(model.solution.rows.hi).all() and np.isfinite(model.solution.report).all(), "its sums are wrong"
    )
    _require((model.solution.pivots >= 0).all(), "its sums are wrong")
    covariance = covariance_from_plain(_without_words(content["covariance"]), model.rank)
    return (
        model,
        covariance,
        Origin(bool(origin["pandas"]), _texts(origin["notes"]), *_texts([origin["aliased"]])),
    )
