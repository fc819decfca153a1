"""Time zones, which are known by a name such as Europe/Paris or by an offset such as +05:30."""

import re
from datetime import UTC, datetime, tzinfo

from betahat.support.errors import DataError, quoted

_OFFSET = re.compile(r"[+-][0-9]{2}:?[0-9]{2}")


def zone_name(zone: tzinfo | None) -> str | None:
    if zone is None:
        return None
    # Where zoneinfo, pytz and dateutil keep it.
    for attribute in ("key", "zone", "_filename"):
        if isinstance(name := getattr(zone, attribute, None), str):
            return name.rpartition("zoneinfo/")[2]
    offset = datetime(2000, 1, 1, tzinfo=zone).strftime("%z")
    return "UTC" if offset == "+0000" else f"{offset[:3]}:{offset[3:5]}"


def is_offset(zone: str) -> bool:
    return _OFFSET.fullmatch(zone) is not None


def zone_of(name: str | None) -> tzinfo:
    if name is None or name == "UTC":
        return UTC
    if is_offset(name):
        return datetime.strptime(name, "%z").tzinfo or UTC
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DataError(
            f"The time zone {quoted(name)} is not known here. Install tzdata, or convert the times to another zone."
        ) from None
