"""Reads times as people type them. One without a zone is local time."""

import re
from datetime import UTC, date, datetime, time, timedelta

from stockade.cli.exits import UsageError

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+)(?: ago)?")


def parse_moment(flag: str, text: str) -> datetime:
    """A day means its start."""
    try:
        if day := _named_day(text):
            return _start_of(day)
        return _ago(text) or datetime.fromisoformat(text.strip().upper()).astimezone()
    except (ValueError, OverflowError, OSError):
        examples = "2026-03-10, 2026-03-10T14:30, 2h, 7d, today, yesterday or tuesday"
        raise UsageError(f"{flag} {text}: expected a time such as {examples}.") from None


def parse_day(flag: str, text: str) -> tuple[datetime, datetime]:
    """The day's start and the next one's, which need not be 24 hours apart."""
    try:
        day = _named_day(text) or date.fromisoformat(text.strip())
        return _start_of(day), _start_of(day + timedelta(days=1))
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"{flag} {text}: expected a day such as 2026-03-10, today, yesterday or tuesday.") from None


def parse_age(flag: str, text: str) -> datetime:
    try:
        moment = _ago(text)
    except (ValueError, OverflowError, OSError):
        moment = None
    if moment is None:
        raise UsageError(f"{flag} {text}: expected an age such as 12h, 30d or 8w.")
    return moment


def local(timestamp: str, form: str) -> str:
    """A record's time, for a person. What is not a time, as in an edited log, is shown as it is."""
    try:
        return datetime.fromisoformat(timestamp).astimezone().strftime(form)
    except (ValueError, TypeError, OverflowError):
        return str(timestamp)


def _named_day(text: str) -> date | None:
    """A weekday is the latest such day, today included; with "last", it is the latest before today."""
    words, today = " ".join(text.lower().split()), date.today()
    if words in ("today", "yesterday"):
        return today - timedelta(days=words == "yesterday")
    name = words.removeprefix("last ")
    for number, weekday in enumerate(_WEEKDAYS):
        if len(name) >= 3 and weekday.startswith(name):
            return today - timedelta(days=(today.weekday() - number) % 7 or (0 if name == words else 7))
    return None


def _ago(text: str) -> datetime | None:
    words = text.strip().lower()
    if match := _AGE.fullmatch("0s" if words == "now" else words):
        unit = match[2].removesuffix("s") if len(match[2]) > 2 else match[2]
        for name, seconds in _SECONDS.items():
            if name.startswith(unit):
                return (datetime.now(UTC) - timedelta(seconds=float(match[1]) * seconds)).astimezone()
    return None


def _start_of(day: date) -> datetime:
    return datetime.combine(day, time()).astimezone()
