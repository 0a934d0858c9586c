"""Reading maps. Each file here shows the same floor, or has a fault that the message must name."""

import functools
import math

import numpy as np
import pytest
import torch
from PIL import Image

import covey
from covey.sim import maps
from tests.support.worlds import sandbox

FLOOR = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
YAML = """image: floor.pgm
resolution: 0.5
origin: [1.0, -2.0, 0.0]
negate: 0
occupied_thresh: 0.65
free_thresh: 0.196
"""
MOVING_AI = "type octile\nheight 3\nwidth 4\nmap\n@..G\n.ST.\n....\n"
PLACE = {"cell": 0.5, "origin": (1, -2)}


def world_of(source, **placement):
    def build(world):
        world.add_agents("agents", 1, covey.Disc())
        world.add_map("walls", source, **placement)

    return sandbox(build).world


def blocked(source, turn=0.0, **placement):
    """Bool ``[row, column]``: what a world finds at the centres of `FLOOR`'s cells; and whether beyond them."""
    x, y = torch.meshgrid(torch.arange(5) + 0.5, 2.5 - torch.arange(3), indexing="xy")
    points = torch.view_as_real(0.5 * torch.complex(x, y) * complex(math.cos(turn), math.sin(turn)) + (1 - 2j))
    inside = (world_of(source, **placement).clearance_at(points.view(1, -1, 2), "walls") < 0).view(3, 5)
    return inside[:, :4].tolist(), bool(inside[:, 4].all())


@pytest.fixture
def ros(tmp_path):
    def write(text=YAML, shades=None, name="floor.pgm", encoding="utf-8"):
        Image.fromarray(np.where(FLOOR, 0, 254).astype(np.uint8) if shades is None else shades).save(tmp_path / name)
        (path := tmp_path / "floor.yaml").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    "file",
    [
        {},
        {"text": YAML.replace("\n", "  \r\n"), "encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"text": YAML.replace("0.5", "5e-1").replace("negate: 0", "negate: false") + "mode: trinary # é\n"},
        {"text": YAML + "saved_by: some other tool\n"},
        {"shades": np.where(FLOOR, 205, 254).astype(np.uint8)},  # unknown
        {"shades": np.where(FLOOR, 100, 210).astype(np.uint8)},
        {"shades": np.where(FLOOR, 0, 65000).astype(np.int32)},
        {"shades": np.where(FLOOR, 0, 180).astype(np.uint8), "text": YAML.replace("0.196", "0.3")},
        {"shades": np.where(FLOOR, 255, 10).astype(np.uint8), "text": YAML.replace("negate: 0", "negate: 1")},
        {"shades": np.where(FLOOR, 255, 10).astype(np.uint8), "text": YAML + "mode: raw\n"},
        {
            "shades": np.where(FLOOR[..., None], (255, 255, 255, 0), 255).astype(np.uint8),
            "name": "a floor.png",
            "text": YAML.replace("floor.pgm", "a floor.png") + "mode: scale\n",
        },
    ],
)
def test_a_ros_map_is_read_as_ros_reads_it(ros, file):
    assert blocked(ros(**file)) == blocked(str(ros(**file))) == (FLOOR.tolist(), True)


@pytest.mark.parametrize(
    ("changes", "occupied", "free"),
    [
        ({"0.196": "0"}, 254, 255),
        ({"0.196": "0.2"}, 203, 204),  # exactly at the threshold
        ({"0.196": "0.9"}, 25, 26),  # Free goes before occupied.
        ({": ": ":\t", "0.196": "0.196\n---\nnegate: 1"}, 205, 206),
        ({"0.65": "65"}, 205, 206),
        ({"0.196": "0.196\nmode: Trinary\nmodel: tb3\norigin_z: 0\nimages: !mine [1]"}, 205, 206),
        ({"0.196": "0.196\nmodel: tb3\nfree_thresh: 0.9"}, 205, 206),
        ({"0.196": "0.196\nmode: SCALE"}, 204, 205),  # Its occupancy is rounded to 0%.
        ({"negate: 0": "negate: 2"}, 50, 49),
        ({"negate: 0": "negate: on"}, 50, 49),
        ({"negate: 0": "negate: n"}, 205, 206),
        ({"negate: 0": "negate: 1\nmode: raw", "0.196": "0", ".pgm": ".png"}, (1, 1, 1, 255), (0, 0, 0, 0)),
        ({"0.196": "3\nmode: raw"}, 101, 100),
        ({".pgm": ".png"}, (255, 255, 255, 254), (255, 255, 255, 255)),
        ({".pgm": ".png"}, (255, 150, 255), (255, 255, 0)),  # by their luma
    ],
)
def test_the_shades_on_either_side_of_free_are_those_of_nav2s_map_server(ros, changes, occupied, free):
    text = functools.reduce(lambda text, change: text.replace(*change), changes.items(), YAML)
    shades = np.uint8([free, occupied])[FLOOR.astype(int)]
    assert blocked(ros(text, shades, text.split()[1])) == (FLOOR.tolist(), True)


def test_an_origin_may_turn_it_and_keywords_replace_what_the_file_says(ros):
    assert blocked(ros(YAML.replace("-2.0, 0.0", "-2.0, 0.7")), turn=0.7) == (FLOOR.tolist(), True)
    other = ros(YAML.replace("0.5", "3").replace("1.0", "7"))
    assert blocked(other, enclosed=False, **PLACE) == (FLOOR.tolist(), False)


@pytest.mark.parametrize("text", [MOVING_AI, "\ufeff" + MOVING_AI.replace("\n", " \r\n") + "\r\n", MOVING_AI.rstrip()])
def test_a_moving_ai_map(tmp_path, text):
    (path := tmp_path / "floor.MAP").write_bytes(text.encode())
    assert blocked(path, **PLACE) == (FLOOR.tolist(), True)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "on nothing"])
def test_an_image_is_blocked_where_it_is_dark(tmp_path, mode):
    image = Image.fromarray(~FLOOR).convert(mode) if mode != "on nothing" else Image.new("RGBA", (4, 3))
    if mode == "on nothing":
        image.putalpha(Image.fromarray(FLOOR).convert("L"))
    image.save(tmp_path / "floor.png")
    assert blocked(image, **PLACE) == blocked(tmp_path / "floor.png", **PLACE) == (FLOOR.tolist(), False)


@pytest.mark.parametrize("array", [FLOOR, FLOOR.tolist(), FLOOR.astype(float), torch.tensor(FLOOR), [FLOOR]])
def test_an_array(array):
    assert blocked(array, **PLACE) == (FLOOR.tolist(), False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML.replace("floor.pgm", "gone.pgm"), "No such file.*gone.pgm"),
        (YAML.replace("floor.pgm", "floor.yaml"), "cannot identify image"),
        (YAML.replace("resolution: 0.5\n", ""), "needs.*resolution"),
        (YAML.replace("0.5", "0,5"), "resolution must be"),
        (YAML.replace("0.5", "-0.5"), "resolution must be above 0"),
        (YAML.replace("[1.0, -2.0, 0.0]", "[1.0]"), "origin must be"),
        (YAML.replace("[1.0,", "[500000,"), "float32"),
        (YAML.replace("negate: 0", "negate: maybe"), "negate must be"),
        (YAML + "mode: binary", "mode must be"),
        (YAML.replace("free_thresh", "free_tresh"), "free_tresh.*free_thresh"),
        (YAML.replace("0.196", "0"), "every cell is blocked"),
        (YAML.replace("]", ""), "line 3"),
        ("", "must have lines such as"),
    ],
)
def test_a_faulty_ros_map_names_its_fault(ros, text, message):
    with pytest.raises(ValueError, match=f"(?s)team 'walls': cannot read the map .*floor.yaml.*{message}"):
        world_of(ros(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MOVING_AI.replace("map\n", ""), "must start with"),
        (MOVING_AI.replace("height 3", "height 4"), "height is 4, but it has 3 rows"),
        (MOVING_AI.replace(".ST.", ".ST"), "row 2 has 3 cells"),
        (MOVING_AI.replace("T", "#"), "row 2 has '#'"),
        (MOVING_AI.replace("height 3", "height 9000000"), "The limit is"),
    ],
)
def test_a_faulty_moving_ai_map_names_its_fault(tmp_path, text, message):
    (path := tmp_path / "floor.map").write_text(text)
    with pytest.raises(ValueError, match=message):
        world_of(path)


@pytest.mark.parametrize(
    ("source", "placement", "message"),
    [
        ("nowhere.png", PLACE, r"(Errno|WinError) 2\].*nowhere.png"),
        (Image.new("L", (4, 3), 255), {}, "pass cell="),
        (255 * FLOOR, {}, "it has 255"),
        (np.zeros(5, bool), {}, "bool array"),
        (np.zeros((9, 9, 3), bool), {}, "bool array"),
        ([], {}, "bool array"),
        (None, {}, "bool array"),
        (FLOOR, {"cell": 0}, "cell must be above 0"),
        (FLOOR, {"origin": 3}, "origin must be"),
        (np.broadcast_to(False, (10**5, 10**5)), {}, "The limit is"),
    ],
)
def test_other_faults(source, placement, message):
    with pytest.raises(ValueError, match=message):
        world_of(source, **placement)


@pytest.mark.parametrize("side", [5000, 100_000])
def test_too_large_an_image_is_refused_by_its_header(tmp_path, side):
    (path := tmp_path / "floor.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())  # It has no pixels to decode.
    with pytest.raises(ValueError, match="limit"):
        maps.read(path, 0.05, None, None)
