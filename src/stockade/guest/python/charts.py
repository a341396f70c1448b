"""Reads a matplotlib figure back into the data that it shows, in the form of the E2B SDKs' `Chart`."""

import re
from typing import Any

Chart = dict[str, Any]

_MOST_POINTS = 100_000
_UNIT = re.compile(r"\s\(([^()]+)\)|\[([^\[\]]+)\]")


def of_figure(figure: Any) -> Chart | None:
    all_axes = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    sizes = [len(line.get_xydata()) for axes in all_axes for line in axes.lines]
    sizes += [len(each.get_offsets()) for axes in all_axes for each in axes.collections]
    if not all_axes or sum(sizes) > _MOST_POINTS:
        return None
    if len(all_axes) == 1:
        return _of_axes(all_axes[0])
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": list(map(_of_axes, all_axes))}


def _of_axes(axes: Any) -> Chart:
    for read in (_pie, _bars, _boxes, _points):
        if chart := read(axes):
            break
    else:
        chart = {"type": "unknown", "elements": []}
    return {**chart, "title": axes.get_title() or None}


def _pie(axes: Any) -> Chart | None:
    slices = [
        {"label": each.get_label(), "angle": round(abs(float(each.theta2 - each.theta1)), 4), "radius": float(each.r)}
        for each in _of_class(axes.patches, "Wedge")
    ]
    return {"type": "pie", "elements": slices} if slices else None


def _bars(axes: Any) -> Chart | None:
    elements, is_upright = [], True
    for place, group in enumerate(_of_class(axes.containers, "BarContainer")):
        is_upright = group.orientation != "horizontal"
        ticks = _ticks(axes.xaxis if is_upright else axes.yaxis)
        for bar, value in zip(group.patches, group.datavalues, strict=True):
            label = _label_near(bar.get_center()[0 if is_upright else 1], ticks)
            elements.append({"label": label, "group": _name(group, f"Group {place}"), "value": float(value)})
    return {"type": "bar", "elements": elements, **_labels(axes, is_upright)} if elements else None


def _boxes(axes: Any) -> Chart | None:
    """A box plot leaves only lines and patches behind, so it is known by its shape."""
    lines = [line.get_xydata().tolist() for line in axes.lines if len(line.get_xydata()) <= 11]
    outlines = [each.get_path().vertices.tolist()[:-1] for each in _of_class(axes.patches, "PathPatch")]
    outlines += [points for points in lines if len(points) in (5, 11) and points[0] == points[-1]]
    strokes = [points for points in lines if len(points) == 2]
    dots = [point for line in axes.lines if line.get_linestyle() == "None" for point in line.get_xydata().tolist()]
    for across, axis in enumerate((axes.xaxis, axes.yaxis)) if outlines and strokes else ():
        boxes = [_box(outline, strokes, dots, across, _ticks(axis)) for outline in outlines]
        if all(boxes):
            return {"type": "box_and_whisker", "elements": boxes, **_labels(axes, not across)}
    return None


def _box(outline: Any, strokes: Any, dots: Any, across: int, ticks: dict[float, str]) -> Chart | None:
    along = 1 - across
    centre = (min(point[across] for point in outline) + max(point[across] for point in outline)) / 2
    centred = [(a, b) for a, b in strokes if abs((a[across] + b[across]) / 2 - centre) < 1e-6]
    whiskers = [point[along] for a, b in centred if a[across] == b[across] for point in (a, b)]
    crossing = [a[along] for a, b in centred if a[across] != b[across] and a[along] == b[along]]
    if len(whiskers) < 4 or not crossing:
        return None
    first, least, third, most = whiskers[:4]
    near = [dot[along] for dot in dots if abs(dot[across] - centre) < 1e-6]
    return {
        "label": _label_near(centre, ticks),
        "min": least,
        "first_quartile": first,
        "median": crossing[2 if len(crossing) > 2 else 0],  # the two caps are drawn first
        "third_quartile": third,
        "max": most,
        "outliers": [value for value in near if not least <= value <= most],
    }


def _points(axes: Any) -> Chart | None:
    # A line such as axhline's is placed on the axes, not among the data.
    lines = [(each, each.get_xydata()) for each in axes.lines if each.get_transform() == axes.transData]
    clouds = [(each, each.get_offsets()) for each in _of_class(axes.collections, "PathCollection")]
    if bool(lines) == bool(clouds):
        return None
    chart: Chart = {"type": "line" if lines else "scatter", **_labels(axes, True)}
    for letter, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        ticks = _ticks(axis)
        chart[f"{letter}_scale"] = _scale(axis)
        chart[f"{letter}_ticks"] = _values(axis, list(ticks))
        chart[f"{letter}_tick_labels"] = list(ticks.values())
    chart["elements"] = []
    for place, (artist, points) in enumerate(lines or clouds):
        xs, ys = _values(axes.xaxis, points[:, 0].tolist()), _values(axes.yaxis, points[:, 1].tolist())
        label = _name(artist, f"{'Line' if lines else 'Series'} {place}")
        chart["elements"].append({"label": label, "points": list(zip(xs, ys, strict=True))})
    return chart


def _labels(axes: Any, is_upright: bool) -> Chart:
    """For bars and boxes, `x` is always the axis of the categories."""
    texts = [axes.get_xlabel(), axes.get_ylabel()]
    labels: Chart = {}
    for letter, text in zip("xy", texts if is_upright else texts[::-1], strict=True):
        unit = _UNIT.search(text)
        labels |= {f"{letter}_label": text or None, f"{letter}_unit": unit and (unit[1] or unit[2])}
    return labels


def _scale(axis: Any) -> str:
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def _values(axis: Any, numbers: list[float]) -> list[Any]:
    if _scale(axis) == "datetime":
        from matplotlib.dates import num2date

        return [each.isoformat() for each in num2date(numbers)]
    names = _ticks(axis) if _scale(axis) == "categorical" else {}
    return [names.get(each, each) for each in numbers]


def _ticks(axis: Any) -> dict[float, str]:
    places = axis.get_majorticklocs()
    return dict(zip(map(float, places), map(str, axis.get_major_formatter().format_ticks(places)), strict=True))


def _label_near(place: float, ticks: dict[float, str]) -> str:
    """Bars of several groups stand beside their tick. A histogram's have none, and go by their middle."""
    nearest = min(ticks, key=lambda tick: abs(tick - place), default=None)
    span = max(ticks, default=0) - min(ticks, default=0)
    is_category = span < len(ticks) and all(tick == round(tick) for tick in ticks)
    if nearest is not None and abs(nearest - place) < (0.5 if is_category else 1e-6):
        return ticks[nearest]
    return f"{place:g}"


def _name(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def _of_class(artists: Any, name: str) -> list[Any]:
    return [each for each in artists if type(each).__name__ == name]
