"""An exported `fleet` policy in ir-sim, with nothing of covey's but the file and the logic of the ROS node.

A world is 8 m square, with a wall that has two doors, and 10 random discs and boxes. Its 12 robots have a Burger's
limits, and a lidar with 5 mm of noise whose rays start behind the robot. ir-sim moves them at 10 Hz, and they get a
command at 5 Hz. Their paths come from Dijkstra's algorithm on a grid, and ignore other robots. One that arrives or
collides stays there. They have 150 s.
"""

import math
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace

import irsim
import numpy as np
import shapely
import yaml
from scipy import sparse, spatial
from scipy.sparse import csgraph

NODE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fleet_node.py"))
SIDE, ROBOTS, CELL = 8.0, 12, 0.05
LIDAR = {"name": "lidar2d", "range_min": 0.12, "range_max": 3.5, "angle_range": math.tau * 359 / 360, "number": 360}
BURGER = {"kinematics": {"name": "diff"}, "shape": {"name": "circle", "radius": 0.11}, "acce": [2.5, 3.2]}
BURGER |= {"vel_min": [-0.22, -2.84], "vel_max": [0.22, 2.84], "sensors": [LIDAR | {"noise": True, "std": 0.005}]}


def obstacles(random):
    found = [shapely.box(x, y, x + w, y + h) for x, y, w, h in [(0, 0, SIDE, 0.1), (0, SIDE - 0.1, SIDE, 0.1)]]
    found += [shapely.box(x, 0, x + 0.1, SIDE) for x in (0, SIDE - 0.1)]
    found += [shapely.box(3.95, low, 4.05, high) for low, high in ((0, 1.5), (2.4, 5.4), (6.4, SIDE))]
    for k in range(10):
        centre, size = (random.uniform(0.8, 2.9) + 4.3 * (k % 2), random.uniform(0.8, 7.2)), random.uniform(0.1, 0.4)
        found.append(shapely.Point(centre).buffer(size, quad_segs=4 if k < 5 else 1))
    return found


def trips(walls, random):
    """Each robot's start, and the tree of shortest paths to its goal; and the points that those are made of."""
    points = (np.indices((round(SIDE / CELL),) * 2).reshape(2, -1).T + 0.5) * CELL
    room = shapely.distance(shapely.union_all(walls), shapely.points(points))
    points, room = points[room > 0.19], room[room > 0.19]
    a, b = spatial.KDTree(points).query_pairs(2.3 * CELL, output_type="ndarray").T
    graph = sparse.csr_array((np.linalg.norm(points[a] - points[b], axis=1), (a, b)), shape=(len(points),) * 2)
    areas = csgraph.connected_components(graph, directed=False)[1]
    spots, ends = np.flatnonzero((room > 0.3) & (areas == np.bincount(areas).argmax())), ([], [])
    for chosen in ends:
        while len(chosen) < ROBOTS:
            spot = random.choice(spots)
            chosen += [spot] * all(math.dist(points[spot], points[other]) > 0.6 for other in chosen)
    return points, ends[0], csgraph.dijkstra(graph, directed=False, indices=ends[1], return_predecessors=True)[1]


def play(file, seed):
    """For each robot, whether it has arrived, and whether it has collided."""
    random = np.random.default_rng(seed)
    points, starts, trees = trips(walls := obstacles(random), random)
    outlines = [shapely.get_coordinates(each)[:-1].tolist() for each in walls]
    world = {
        "world": {"width": SIDE, "height": SIDE, "step_time": 0.1, "collision_mode": "stop"},
        "robot": [
            BURGER | {"state": [*points[k].tolist(), random.uniform(-3, 3)], "goal": [-9, -9, 0]} for k in starts
        ],
        "obstacle": [{"shape": {"name": "polygon", "vertices": each}, "state": [0, 0, 0]} for each in outlines],
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "world.yaml")).write_text(yaml.safe_dump(world))
        env = irsim.make(str(path), display=False, disable_all_plot=True, log_level="ERROR", seed=seed)
    pilots, nearest = [NODE["Pilot"](file) for _ in starts], spatial.KDTree(points)
    arrived, collided = np.zeros((2, ROBOTS), bool)
    for _ in range(750):
        commands = []
        for k, (robot, pilot) in enumerate(zip(env.robot_list, pilots, strict=True)):
            x, y, yaw = robot.state[:3, 0]
            way = [nearest.query((x, y))[1]]
            while trees[k, way[-1]] >= 0:
                way.append(trees[k, way[-1]])
            own = (points[way] - (x, y)) @ [[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]]
            arrived[k] |= np.linalg.norm(own[-1]) < NODE["GOAL_RADIUS"]
            scan = SimpleNamespace(**robot.get_lidar_scan())
            commands.append(np.c_[[0.0, 0.0] if arrived[k] else list(pilot.command(scan, robot.velocity[:, 0], own))])
        for _ in range(2):
            env.step(commands)
            collided |= [robot.collision_flag for robot in env.robot_list]
        if (arrived | collided).all():
            break
    env.end(0)
    return list(zip(arrived.tolist(), collided.tolist(), strict=True))
