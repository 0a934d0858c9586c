"""Path distances and waypoints."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.compiler import native
from covey.scenarios.fleet.buildings import buildings
from covey.sim import roadmaps
from tests.support.floors import drawn, noise, on
from tests.support.outlines import blocked_area
from tests.support.paths import descend, exact_lengths
from tests.support.worlds import close

ROOMS = drawn("....#.....", "....#.....", "..###..#..", ".......#..", ".......#..", "####.###..", "..........")
WAY = {"a": "agents", "b": "goals", "around": "walls"}


def beside_exact(cells, cell, radius, enclosed=True):
    world = on(cells, covey.Disc(radius), 60, cell=cell, enclosed=enclosed).world
    world["goals"].pos = world["agents"].pos.roll(1, 0)  # The robot fits there.
    area = blocked_area(np.pad(cells, 1, constant_values=enclosed), cell, (-cell, -cell, 0)).simplify(0)
    ends, found = (
        [world[team].pos[:, 0].double().numpy() for team in ("agents", "goals")],
        world.path_distance(**WAY)[:, 0].numpy(),
    )
    exact, wider = (exact_lengths(area, radius + more, *ends) for more in (0, 0.005))
    assert (exact > 1.2 * world.distance("agents", "goals")[:, 0].numpy()).sum() > 3
    return found, np.where(
        (wider > 1.1 * exact) & (found > 1.1 * exact), wider, exact
    )  # A gap that only just fits may be shut.


@pytest.mark.parametrize(
    ("fineness", "radius", "enclosed"), [(1, 0.1, True), (1, 0.15, True), (4, 0.1, False), (12, 0.001, True)]
)
def test_path_distances_are_within_3_percent_of_the_exact_ones(fineness, radius, enclosed):
    found, exact = beside_exact(ROOMS.repeat(fineness, 0).repeat(fineness, 1), 0.5 / fineness, radius, enclosed)
    np.testing.assert_allclose(found, exact, rtol=0.03)


@pytest.mark.parametrize("seed", [0, 3])
def test_they_are_so_among_furniture_at_any_angle_too(seed):
    np.testing.assert_allclose(*beside_exact(buildings(4, 5.0, 7)[seed], 0.1, 0.11), rtol=0.03)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0.03, 0.2), st.booleans())
def test_no_descent_sticks_and_waypoints_lead_to_the_goal(seed, radius, specks):
    world = on(
        noise(seed, 50, 50, 0.02) if specks else buildings(1, 5.0, seed)[0], covey.Disc(radius), 30, enclosed=True
    ).world
    world["goals"].pos = world["agents"].pos.roll(1, 0)
    has_way = (lengths := world.path_distance(**WAY)).isfinite()
    assert descend(world, 400, 0.05, 24)[has_way].max() < 0.06
    pos, walked = world["agents"].pos.clone(), torch.zeros_like(lengths)
    for _ in range(200):
        after = world.waypoint(**WAY, ahead=0.1, at=pos)
        pos, walked = after, walked + (after - pos).norm(dim=-1)
    close(pos[has_way], world["goals"].pos[has_way], 1e-4)
    assert ((walked - lengths).abs() < 0.03 * lengths + radius)[has_way].all()  # They may cut a corner a little.


def wall_with_a_gap():
    cells = np.zeros((20, 20), bool)
    cells[5:, 10], cells[17, 10] = True, False
    return cells


def across(cells, radius, **make):
    world = on(cells, covey.Disc(radius), make=make, enclosed=True).world
    world["agents"].pos, world["goals"].pos = (0.5, 0.25), (1.5, 0.25)
    return world


def test_a_path_leads_through_no_gap_that_is_too_narrow_not_even_a_straight_one():
    cells = wall_with_a_gap()
    assert across(cells, 0.05).path_distance(**WAY).item() == pytest.approx(1.0)
    assert 2.8 < across(cells, 0.055).path_distance(**WAY).item() < 3.2
    assert 3 < across(cells, 0.04).path_distance(**WAY, margin=0.11).item() < 3.5
    cells[:5, 10] = True
    world = across(cells, 0.15)
    assert world.path_distance(**WAY).item() == math.inf
    close(world.waypoint(**WAY), (0.5, 0.25))


def test_a_slanting_gap_that_only_just_fits_is_open_or_shut_for_every_line_of_sight():
    cells = np.zeros((20, 20), bool)
    cells[:8, 9], cells[10:18, 11] = True, True  # Their ends are 0.224 m apart.
    world = on(cells, covey.Disc(0.11), 200, enclosed=True).world
    world["goals"].pos = (1.6, 1.6)
    assert descend(world, 100, 0.1, 8)[world.path_distance(**WAY).isfinite()].max() < 0.1


def test_a_waypoint_lies_that_far_along_the_way():
    cells = wall_with_a_gap()
    close(across(cells, 0.04).waypoint(**WAY), (1.0, 0.25))
    close(across(cells, 0.04).waypoint(**WAY, ahead=7), (1.5, 0.25))
    world = across(cells, 0.1)
    for ahead in (0.3, 1.55, 2.5):  # Before the end of the wall, beside it, and beyond it.
        rest = world.path_distance(**WAY, at=world.waypoint(**WAY, ahead=ahead))
        close(rest, world.path_distance(**WAY) - ahead, 0.02)
    with pytest.raises(ValueError, match="ahead must be at least 0"):
        world.waypoint(**WAY, ahead=-1)


def test_with_hubs_paths_are_longer_but_still_have_no_pits(monkeypatch):
    def world():
        roadmaps._tables.cache_clear()
        return on(noise(5, 60, 60, 0.03), covey.Disc(0.06), 60, enclosed=True).world

    exact = world().path_distance(**WAY)
    monkeypatch.setattr(roadmaps, "_MOST_EXACT_WORK", 0)
    monkeypatch.setattr(roadmaps, "_HUBS_WORK", 0)
    rough, has_way = world(), exact.isfinite()
    roadmaps._tables.cache_clear()
    excess = (rough.path_distance(**WAY) / exact)[has_way]
    assert (excess.min() > 0.999, 1.001 < excess.mean() < 1.1) == (True, True)
    assert descend(rough, 400, 0.05, 24)[has_way].max() < 0.12


def test_slow_tables_are_kept_on_disk_and_a_damaged_file_is_replaced(monkeypatch, tmp_path):
    def length():
        roadmaps._tables.cache_clear()
        return across(wall_with_a_gap(), 0.12, compile=False).path_distance(**WAY).item()

    built, build = [], roadmaps._built
    monkeypatch.setattr(native, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(roadmaps, "_WORTH_KEEPING", -1)
    monkeypatch.setattr(roadmaps, "_built", lambda *given: built.append(1) or build(*given))
    assert (length(), len(built)) == (length(), 1)
    (file,) = tmp_path.glob("paths-*")
    for damaged in (file.read_bytes()[:999], b""):
        file.write_bytes(damaged)
        assert length() == length() < 4
    assert len(built) == 3


def test_a_map_with_too_many_corners_is_refused(monkeypatch):
    monkeypatch.setattr(roadmaps, "MOST_CORNERS", 20)
    with pytest.raises(ValueError, match="corners, and path distances allow 20"):
        on(noise(77)).world.path_distance(**WAY)
