"""Names at the tips of arrows, kept apart and inside the axes.

Lengths are in points, and a box is its centre and half its size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

_MARGIN = 1.5  # kept free around each name
_NEAR = 10.0  # a name this near to another tip could be taken for that one's
_FONT_SCALES = 0.85 ** np.arange(12)

# What each fault costs, as the length of leader line that is worth drawing to avoid it.
_OVERLAP = 1e6
_STRUCK_OUT = 50.0


def _overlap(offsets: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Whether two boxes overlap, from the offset of their centres and the sum of their halves."""
    return (abs(offsets) < halves).all(-1)


def _strikes(a: np.ndarray, b: np.ndarray, centres: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Whether the segment `ab` enters a box: no axis separates them, nor does its own normal."""
    along, offsets = (b - a) / 2, (a + b) / 2 - centres
    normal = along[..., ::-1] * (1, -1)
    is_across = abs(np.vecdot(normal, offsets)) <= np.vecdot(abs(normal), halves)
    return _overlap(offsets, halves + abs(along)) & is_across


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

    Each box in turn takes a place near its own tip and no other, off the arrows, and off the boxes
    and leader lines so far.
    """
    centres, worst = np.empty_like(tips), 0.0
    for i, (tip, half) in enumerate(zip(tips, halves, strict=True)):
        places = _candidates(tip, half, room)[:, None]
        nearest = np.clip(tips, places - half, places + half)
        distances = np.linalg.norm(nearest - tips, axis=-1)
        rival = np.delete(distances, i, 1).min(1, initial=_NEAR)
        struck = _strikes(origin, tips, places, half).sum(1)
        struck += _strikes(tip, nearest[:, i, None], centres[:i], halves[:i]).sum(1)
        struck += _strikes(tips[:i], centres[:i], places, half).sum(1)
        overlaps = _overlap(places - centres[:i], half + halves[:i]).sum(1)
        costs = distances[:, i] + 2 * (_NEAR - rival) + _STRUCK_OUT * struck + _OVERLAP * overlaps
        centres[i], worst = places[costs.argmin(), 0], max(worst, costs.min())
    return centres, worst < _OVERLAP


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
            if apart:
                break
        for text, centre in zip(shown, to_points.inverted().transform(centres), strict=True):
            text.set_position(centre)
        ends = np.clip(tips, centres - halves + _MARGIN / 2, centres + halves - _MARGIN / 2)
        lines = np.stack([tips, ends, np.full_like(tips, np.nan)], 1).reshape(-1, 2)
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
