"""Sizes and places: on the screen, and in the smaller picture of it that a model is shown."""

import math
from dataclasses import dataclass

from stockade.errors import InvalidArgument
from stockade.sandbox import arguments

Point = tuple[int, int]
Size = tuple[int, int]
Region = tuple[int, int, int, int]  # x, y, width and height

USUAL_SIZE = (1280, 800)
_SMALLEST, _LARGEST = 200, 4096
# Anthropic's API shrinks a larger image itself, and the model's coordinates would then be in a size unknown to us.
_LONGEST_EDGE, _MOST_PIXELS = 1568, 1_150_000


def screen_size(value: object) -> Size:
    numbers = _whole_numbers(value, 2)
    if numbers is None or not all(_SMALLEST <= each <= _LARGEST for each in numbers):
        arguments.refuse("size", f"(width, height), each from {_SMALLEST} to {_LARGEST} pixels", value)
    return numbers[0], numbers[1]


def size_for_models(screen: Size) -> Size:
    factor = min(1, _LONGEST_EDGE / max(screen), math.sqrt(_MOST_PIXELS / math.prod(screen)))
    return int(screen[0] * factor), int(screen[1] * factor)


@dataclass(frozen=True)
class Space:
    """The coordinates of a picture of `size` that shows the whole `screen`."""

    size: Size
    screen: Size

    def point(self, name: str, value: object) -> Point:
        """Checks a point of this space, and gives the screen's pixel under its middle."""
        if (numbers := _whole_numbers(value, 2)) is None:
            arguments.refuse(name, "two whole numbers, x and y", value)
        (x, y), (width, height) = numbers, self.size
        if not (0 <= x < width and 0 <= y < height):
            arguments.refuse(name, f"on the screen, with x from 0 to {width - 1} and y from 0 to {height - 1}", value)
        return _converted((x, y), self.size, self.screen)

    def from_screen(self, point: Point) -> Point:
        return _converted(point, self.screen, self.size)

    def region(self, name: str, value: object) -> Region:
        if (numbers := _whole_numbers(value, 4)) is None:
            arguments.refuse(name, "four whole numbers: x0, y0, x1 and y1", value)
        (x0, y0, x1, y1), (width, height) = numbers, self.size
        if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
            raise InvalidArgument(f"{name} must have 0 <= x0 < x1 <= {width} and 0 <= y0 < y1 <= {height}.")
        left, right = (each * self.screen[0] // width for each in (x0, x1))
        top, bottom = (each * self.screen[1] // height for each in (y0, y1))
        return left, top, right - left, bottom - top

    def fitted(self, region: Region) -> Size:
        """The largest picture of the region, in its own shape, that is no larger than a screenshot."""
        factor = min(self.size[0] / region[2], self.size[1] / region[3])
        return max(1, round(region[2] * factor)), max(1, round(region[3] * factor))


def _converted(point: Point, old: Size, new: Size) -> Point:
    return (2 * point[0] + 1) * new[0] // (2 * old[0]), (2 * point[1] + 1) * new[1] // (2 * old[1])


def _whole_numbers(value: object, count: int) -> list[int] | None:
    if not isinstance(value, list | tuple) or len(value) != count:
        return None
    if all(type(each) is int or (type(each) is float and each.is_integer()) for each in value):
        return [int(each) for each in value]
    return None
