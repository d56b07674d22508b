"""A quick way to the last replay. Most calls repeat the one before, with a flat list of arrays of the same forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...devices.runtime.view import View, unwrap
from ...matrix.matrix import Matrix
from ..programs.watch import Watch
from .arguments import ARRAY, Arguments, view_for
from .replay import Replay


class Express:
    def __init__(self, forms: list[tuple[Any, ...]], watch: Watch, replay: Replay) -> None:
        self._forms, self._watch, self.replay = forms, watch, replay
        layouts = [layout for _, _, layout, _ in forms if layout]
        self._may_repeat = len(set(layouts)) < len(layouts)

    @classmethod
    def after(
        cls, args: Sequence[Any], arguments: Arguments, inputs: Sequence[View], watch: Watch, replay: Replay
    ) -> Express | None:
        """None unless each argument is an array of its own that needs no copy, None, a whole number or a string."""
        if len(arguments.tokens) != len(args):
            return None
        forms, views = list[tuple[Any, ...]](), iter(inputs)
        for item, token in zip(args, arguments.tokens):
            if item is None or type(item) in (bool, int, str):
                forms.append((type(item), item, None, None))
            elif token is ARRAY and (
                type(item) is Matrix or (type(item) is np.ndarray and inputs[0][0].info.memory == "host")
            ):
                device, _, layout, writeable, _ = next(views)
                forms.append((type(item), device, layout, writeable))
            else:
                return None
        return cls(forms, watch, replay)

    def inputs_of(self, args: Sequence[Any]) -> tuple[list[Any], list[View]] | None:
        """The arrays and their views, if the replay holds for this call."""
        if len(args) != len(self._forms):
            return None
        arrays, inputs = [], []
        for item, (kind, expected, layout, writeable) in zip(args, self._forms):
            if type(item) is not kind or (layout is None and item != expected):
                return None
            if layout is not None:
                if kind is not Matrix and item.dtype != layout[0]:
                    return None
                device, _, own, is_writeable, storage = view = (
                    unwrap(item) if kind is Matrix else view_for(item, expected)
                )
                if device is not expected or own != layout or is_writeable is not writeable:
                    return None
                if storage is not None and (storage.is_trained or storage.parent is not None):
                    return None
                arrays.append(item)
                inputs.append(view)
        if self._may_repeat and len(set(map(id, arrays))) < len(arrays):
            return None
        return (arrays, inputs) if self._watch.is_current() and self.replay.objection(inputs) is None else None
