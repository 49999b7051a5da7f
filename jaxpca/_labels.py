"""Names at the tips of arrows, kept apart and inside the axes. Lengths are in points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

_MARGIN = 1.5  # kept free around each name
_NEAR = 5.0  # a name further than this from its tip gets a leader line
_FONT_SCALES = 0.85 ** np.arange(12)
_LEGIBLE = 0.75  # below this scale, a font shrinks only to keep the names off each other
_SWEEPS = 4

# What each fault costs, as the length of leader line that is worth drawing to avoid it.
_OVERLAP = 1e6
_STRUCK_OUT = 100.0
_CROSSING = 25.0
_BACKWARDS = 8.0


def _nearest(points: np.ndarray, centres: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """The point of each box that is nearest. A box is its centre and half its size."""
    return np.clip(points, centres - halves, centres + halves)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.hypot(vectors[..., 0], vectors[..., 1])


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _overlap(offsets: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Whether two boxes overlap, from the offset of their centres and the sum of their halves."""
    return (abs(offsets[..., 0]) < halves[..., 0]) & (abs(offsets[..., 1]) < halves[..., 1])


def _strikes(a: np.ndarray, b: np.ndarray, centres: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Whether the segment `ab` enters a box: no axis separates them, nor does its own normal."""
    along, offsets = (b - a) / 2, (a + b) / 2 - centres
    width = abs(along[..., 0]) * halves[..., 1] + abs(along[..., 1]) * halves[..., 0]
    return _overlap(offsets, halves + abs(along)) & (abs(_cross(along, offsets)) <= width)


def _crosses(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Whether the segments `ab` and `cd` cross."""
    parts_cd = _cross(b - a, c - a) * _cross(b - a, d - a) < 0
    return parts_cd & (_cross(d - c, a - c) * _cross(d - c, b - c) < 0)


def _candidates(tip: np.ndarray, half: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Centres for one box: on rings around its tip, and on a grid for when those are taken."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    ways = np.stack([np.cos(angles), np.sin(angles)], 1)
    radii = np.array([1, 4, 8, 12, 17, 23, 30, 38, 48, 60])[:, None, None]
    rings = tip + radii * ways + half * np.clip(1.5 * ways, -1, 1)
    grid = np.stack(np.meshgrid(np.linspace(0, 1, 5), np.linspace(0, 1, 24)), -1) * room
    return np.clip(np.concatenate([rings.reshape(-1, 2), grid.reshape(-1, 2)]), half, room - half)


def _arrange(
    origin: np.ndarray, tips: np.ndarray, halves: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, bool]:
    """A centre for each box between 0 and `room`, and whether the boxes are all apart.

    Each box in turn takes its best place given the others, from several starting orders.
    """
    n, arrows = len(tips), tips - origin
    places = np.stack([_candidates(*pair, room) for pair in zip(tips, halves, strict=True)])
    ends = _nearest(tips[:, None], places, halves[:, None])

    def alone(i: int) -> np.ndarray:
        place, end, others = places[i, :, None], ends[i, :, None], np.arange(n) != i
        away, distance = places[i] - tips[i], _length(ends[i] - tips[i])
        forwards = away @ arrows[i] / np.maximum(_length(away) * _length(arrows[i]), 1e-9)
        rivals = _length(_nearest(tips[others], place, halves[i]) - tips[others])
        return (
            distance * (1 + distance / 100)
            + _BACKWARDS * (1 - forwards)
            + 2 * np.maximum(2 * _NEAR - rivals.min(1, initial=np.inf), 0)
            + _STRUCK_OUT * _strikes(origin, tips, place, halves[i]).sum(1)
            + _CROSSING / 2 * _crosses(tips[i], end, origin, tips[others]).sum(1)
        )

    def together(i: int, chosen: dict[int, int], at: Any = slice(None)) -> np.ndarray:
        others = np.array([j for j in chosen if j != i], int)
        theirs = others, np.array([chosen[j] for j in others], int)
        place, end = places[i, at, None], ends[i, at, None]
        return (
            _OVERLAP * _overlap(place - places[theirs], halves[i] + halves[others])
            + _STRUCK_OUT * _strikes(tips[i], end, places[theirs], halves[others])
            + _STRUCK_OUT * _strikes(tips[others], ends[theirs], place, halves[i])
            + _CROSSING * _crosses(tips[i], end, tips[others], ends[theirs])
        ).sum(-1)

    own = [alone(i) for i in range(n)]

    def settle(order: list[int]) -> tuple[float, list[int]]:
        chosen: dict[int, int] = {}
        for _ in range(_SWEEPS):
            before = dict(chosen)
            for i in order:
                chosen[i] = int(np.argmin(own[i] + together(i, chosen)))
            if chosen == before:
                break
        cost = sum(own[i][at] + together(i, chosen, at) / 2 for i, at in chosen.items())
        return float(cost), [chosen[i] for i in range(n)]

    keys = _length(arrows), tips[:, 1], halves[:, 0]
    cost, best = min(settle(np.argsort(way * key).tolist()) for key in keys for way in (1, -1))
    return places[np.arange(n), best], cost < _OVERLAP


class _Leaders(Line2D):
    """The leader lines. They are drawn just before the names, and so can place them.

    Only then are the size and the limits of the axes final.
    """

    def __init__(self, colour: Any) -> None:
        super().__init__([], [], color=colour, alpha=0.7, linewidth=0.5, marker="", linestyle="-")
        self.tips: dict[Text, np.ndarray] = {}
        self._shrunk: dict[Text, tuple[Any, Any]] = {}  # font sizes: wanted, and given

    def draw(self, renderer: Any) -> None:
        self.place(renderer)
        super().draw(renderer)

    def place(self, renderer: Any = None) -> None:
        ax: Any = self.axes
        from_pixels = Affine2D().translate(*-ax.bbox.min).scale(72 / ax.figure.dpi)
        to_points, room = ax.transData + from_pixels, from_pixels.transform(ax.bbox.max)
        self.set_data([], [])
        shown = []
        for text in (text for text in self.tips if text.axes is ax and text.get_visible()):
            tip = to_points.transform(self.tips[text])
            if np.all((tip >= 0) & (tip <= room)):
                shown.append(text)
            else:  # matplotlib hides this arrow, so its name goes where it is clipped
                text.set_position(to_points.inverted().transform(-room))
        if not shown or room.min() <= 0:
            return
        origin = to_points.transform((0, 0))
        tips = to_points.transform([self.tips[text] for text in shown])
        for scale in _FONT_SCALES:
            halves = np.array([self._resize(text, scale, room, renderer) for text in shown])
            centres, apart = _arrange(origin, tips, halves, room)
            struck = _strikes(origin, tips, centres[:, None], halves[:, None] - _MARGIN).any()
            if apart and (scale < _LEGIBLE or not struck):
                break
        for text, centre in zip(shown, to_points.inverted().transform(centres), strict=True):
            text.set_position(centre)
        distances = _length(_nearest(tips, centres[:, None], halves[:, None]) - tips)
        own = distances.diagonal()
        led = (own > _NEAR) | ((distances < own[:, None] + _NEAR).sum(1) > 1)
        ends = _nearest(tips, centres, halves - _MARGIN / 2)
        lines = np.stack([tips, ends, np.full_like(tips, np.nan)], 1)[led].reshape(-1, 2)
        self.set_data(*to_points.inverted().transform(lines).T)

    def _resize(self, text: Text, scale: float, room: np.ndarray, renderer: Any) -> np.ndarray:
        """Scale the font, and shrink it until the name fits. Returns half the size of its box."""
        wanted, given = self._shrunk.get(text, (None, None))
        if text.get_fontsize() != given:  # the user has set it
            wanted = text.get_fontsize()
        for further in _FONT_SCALES:
            text.set_fontsize(max(wanted * scale * further, 1))
            pixels = np.array(text.get_window_extent(renderer).size)
            half = pixels * 72 / text.figure.dpi / 2 + _MARGIN
            if np.all(2 * half <= room):
                break
        self._shrunk[text] = wanted, text.get_fontsize()
        return half


def label_arrows(ax: Axes, tips: np.ndarray, names: Sequence[str], colour: Any) -> None:
    """Name the arrows that go from the origin to `tips`, in data coordinates."""
    leaders = next((line for line in ax.lines if isinstance(line, _Leaders)), None)
    if leaders is None:
        leaders = _Leaders(colour)
        ax.add_artist(leaders).set_in_layout(False)
    backing = {"facecolor": ax.get_facecolor(), "alpha": 0.7, "linewidth": 0, "pad": 0.5}
    style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "small", **PLAIN}
    for tip, name in zip(tips, names, strict=True):
        text = ax.text(tip[0], tip[1], name, bbox=backing, clip_on=True, in_layout=False, **style)
        leaders.tips[text] = tip
    leaders.place()
