"""Numbers the cases."""

import functools
import random

import numpy as np

from support.fuzz import kernels, library
from support.fuzz.scene import Scene, TooLarge

CASES_PER_CLASS = 200
FAMILIES = (
    *(library.move, library.streamed_move, library.cast, library.elementwise, library.fill),
    *(kernels.flip_tiles, kernels.shift_tiles, kernels.reduce_axis, kernels.gather),
    *(library.move, library.streamed_move, library.overlapping_move),  # the main job gets a larger share
)


@functools.lru_cache(maxsize=1)
def _class(number):
    family = FAMILIES[number % len(FAMILIES)]
    return family.__name__, family(random.Random(f"class {number}"))


def run_case(device, number):
    name, case = _class(number // CASES_PER_CLASS)
    rng = random.Random(f"case {number}")
    while True:
        scene = Scene(device, rng)
        try:
            with np.errstate(all="ignore"):  # random bits hold NaNs and huge numbers
                return case(scene)
        except TooLarge:
            continue
        except Exception as error:
            error.add_note("\n  ".join([f"case {number}, {name}, on {device}:", *scene.story]))
            raise
