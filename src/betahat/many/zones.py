"""Times are read as UTC. In tables the key columns get their zones back, so that they join with the data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from betahat.tables import Table


def time_zones(data: Any, arrays: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """For those of these time columns that have one."""
    zones = {}
    for name in names:
        if name in arrays:
            dtype = getattr(arrays[name], "dtype", None)
        elif isinstance(data, Mapping):
            dtype = getattr(data.get(name), "dtype", None)
        elif hasattr(type(data), "collect_schema"):
            dtype = data.collect_schema().get(name)
        elif hasattr(type(data), "column_names"):
            dtype = data.schema.field(name).type
        else:
            dtypes = getattr(data, "dtypes", None)
            dtype = dtypes.get(name) if dtypes is not None and hasattr(dtypes, "get") else None
        dtype = getattr(dtype, "pyarrow_dtype", dtype)
        if zone := getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None):
            zones[name] = zone
    return zones


def in_zones(table: Table, zones: Mapping[str, Any], *, pandas: bool) -> Table:
    for key, zone in zones.items():
        name = key if "datetime" in str(table[key].dtype).lower() else f"{key}_key"
        if pandas:
            table[name] = table[name].dt.tz_localize("UTC").dt.tz_convert(zone)
        else:
            import polars as pl

            times = table[name].dt.replace_time_zone("UTC")
            # polars knows only named zones; in any other, the same instants stay in UTC.
            with suppress(pl.exceptions.PolarsError):
                times = times.dt.convert_time_zone(str(zone))
            table = table.with_columns(times)
    return table
