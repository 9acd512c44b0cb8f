"""Where the picture of Montezuma's Revenge puts the player."""

import types

import numpy as np

from tfa_ext.reporting.routes import Routes


def picture_of(steps):
    ram = np.zeros(128, np.uint8)
    screen = np.zeros((210, 160, 3), np.uint8)
    viewer = types.SimpleNamespace(ram=lambda: ram, render=lambda: screen)
    routes = Routes("MontezumaRevengeNoFrameskip-v4", viewer)
    for number, (room, x) in enumerate(steps):
        ram[[3, 42, 43]] = room, x, 235
        routes.note(is_first=number == 0)
    return routes.picture()


def test_a_place_that_belongs_to_the_next_room_is_not_drawn():
    walk = [(6, 12), (6, 8), (5, 152), (5, 146)]
    assert picture_of([*walk, (5, 140)]) != picture_of(walk)
    assert picture_of([*walk, (5, 2), (5, 2)]) == picture_of(walk)  # out and back in each step
    assert picture_of([*walk, (6, 144)]) == picture_of(walk)  # the room changes before the place
