"""The physical constants of a world and of its teams."""

from dataclasses import dataclass

from covey.core.picture import View
from covey.util.colors import rgb
from covey.util.options import Checked, option


@dataclass(frozen=True, kw_only=True)
class WorldSettings(Checked):
    """The keywords of `Blueprint.configure`."""

    dt: float = option(0.1, "s: the length of a step", above=0)
    substeps: int = option(1, "physics updates per step; by default as many as keep it stable", least=1, most=10_000)
    drag: float = option(0.25, "share of velocity and spin lost per step, whatever dt is", least=0, most=1)
    linear_friction: float = option(0.0, "m/s^2 of braking", least=0)
    angular_friction: float = option(0.0, "rad/s^2 of braking", least=0)
    gravity: tuple[float, float] = option((0.0, 0.0), "m/s^2")
    contact_stiffness: float = option(100.0, "N/m of overlap", least=0)
    contact_margin: float = option(1e-3, "m over which the contact force bends in", above=0)
    contact_damping: float = option(0.0, "N per m/s at which two touching bodies close in or part", least=0)
    contact_friction: float = option(0.0, "N of sliding friction per N that presses two bodies together", least=0)
    hard_walls: bool = option(True, "nothing can cross a fixed line, box, polygon or map, however fast it is")
    solid: bool = option(True, "likewise for all other bodies; and outlines that cross push each other apart")
    joint_stiffness: float = option(130.0, "N/m of gap at a pin", least=0)
    lock_stiffness: float = option(1.0, "N m per rad of twist at a lock, for small twists", least=0)
    x_bounds: tuple[float, float] | None = option(None, "m: the lowest and highest x of any centre")
    y_bounds: tuple[float, float] | None = option(None, "m: the lowest and highest y of any centre")
    stop_at_bounds: bool = option(False, "a body held at a bound loses its velocity along that axis")
    view: View | None = option(None, "m: the range of x and of y that pictures show; by default, all the bodies")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in (("x_bounds", self.x_bounds), ("y_bounds", self.y_bounds)):
            if bounds and bounds[0] > bounds[1]:
                raise ValueError(f"{name} must be (low, high), got {bounds}")
        if self.view and any(low >= high for low, high in self.view):
            raise ValueError(f"view must give the low end of each axis first, got {self.view}")


@dataclass(frozen=True, kw_only=True)
class TeamSettings(Checked):
    """The keywords of `Blueprint.add_bodies` and `Blueprint.add_agents`."""

    mass: float | tuple[float, ...] = option(1.0, "kg: one value, or one for each body", above=0)
    movable: bool = option(False, "forces move it (true by default for agents)")
    rotatable: bool = option(False, "torques turn it (true by default for agents)")
    collide: bool | str | tuple[str, ...] = option(True, "with everything, nothing, or the teams named")
    drag: float | None = option(None, "replaces the world's", least=0, most=1)
    linear_friction: float | None = option(None, "m/s^2; replaces the world's", least=0)
    angular_friction: float | None = option(None, "rad/s^2; replaces the world's", least=0)
    gravity: tuple[float, float] = option((0.0, 0.0), "m/s^2; adds to the world's")
    max_speed: float | None = option(None, "m/s: limits the velocity's length", least=0)
    max_axis_speed: float | None = option(None, "m/s: limits each of its components", least=0)
    max_force: float | None = option(None, "N: limits the applied force's length", least=0)
    max_axis_force: float | None = option(None, "N: limits each of its components", least=0)
    max_torque: float | None = option(None, "N m: limits the applied torque", least=0)
    color: str | tuple[float, float, float] | None = option(
        None, "in pictures: a name or red, green and blue; or 'each' or 'hidden'"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.color not in (None, "each", "hidden"):
            rgb(self.color)
