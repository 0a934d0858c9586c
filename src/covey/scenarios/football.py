from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.sim import Blueprint, Canvas, Disc, Scenario, World, option

HALF_LENGTH, HALF_WIDTH = 1.5, 0.75  # m, of the pitch
POST = 0.35  # m from the middle of a goal to each post
RUN_OFF = 0.15  # m that players may go beyond the pitch, and the depth of a goal
KICK_OFF = ((-1.3, -0.2), (-0.6, 0.6))  # m: where a team starts, in its own frame
PLAYER_RADIUS, BALL_RADIUS = 0.05, 0.04  # m
REACH = PLAYER_RADIUS + BALL_RADIUS  # m between their centres as they touch
CLOSE = 0.15  # m: players see the offset to the ball a second time, cut to this length, which magnifies a touch
TOP_SPEED = 0.4  # m/s: what a player's 1 N gives against the default drag
GOAL_REWARD = 10.0
FORWARD = {"blue": 1.0, "red": -1.0}  # along x, towards the goal that each team attacks
OPPONENT = {"blue": "red", "red": "blue"}


@dataclass(kw_only=True)
class Football(Scenario):
    """Two teams each try to push a ball into the other's goal.

    Blue learns, and red is a script unless `ai_red_agents=False`. The ball bounces off boards round the pitch. Players
    step over them, so they can get behind a ball in a corner.
    Red's observations and actions are mirrored in x, so each team attacks along +x. If the teams are of one size, one
    policy can play both: `policies={"blue": "team", "red": "team"}`.
    Observation: position, velocity, the offset to the ball, the same cut to 0.15 m, the ball's velocity, the offsets
    to each teammate and opponent, and the opponents' velocities.
    A goal ends the episode, earns 10 and costs the other team 10. It is a success if blue scored, and `info` has
    blue's `scored` and `conceded`.
    """

    max_steps: ClassVar[int] = 500

    n_blue_agents: int = option(3, "how many attack to the right", least=1, most=11)
    n_red_agents: int = option(3, "how many attack to the left", least=1, most=11)
    ai_red_agents: bool = option(True, "a script plays red; otherwise red is a second group, as for self-play")
    pos_shaping_factor_ball_goal: float = option(4.0, "reward per metre that the ball gains from one goal to the other")
    pos_shaping_factor_agent_ball: float = option(1.0, "reward per metre that a player runs towards the ball")

    @property
    def groups(self) -> tuple[str, ...]:
        return ("blue",) if self.ai_red_agents else ("blue", "red")

    def build(self, world: Blueprint) -> None:
        x, y = HALF_LENGTH + RUN_OFF, HALF_WIDTH + RUN_OFF
        world.configure(substeps=2, contact_stiffness=150, x_bounds=(-x, x), y_bounds=(-y, y), stop_at_bounds=True)
        player: dict[str, Any] = {"shape": Disc(PLAYER_RADIUS), "max_force": 1.0, "rotatable": False}
        script = self.red_script if self.ai_red_agents else None
        world.add_agents("blue", self.n_blue_agents, **player, color="blue")
        world.add_agents("red", self.n_red_agents, **player, color="red", script=script)
        world.add_bodies("ball", 1, Disc(BALL_RADIUS), movable=True, mass=0.25, drag=0.05, max_speed=0.8, color="black")
        upper = [(HALF_LENGTH, POST), (HALF_LENGTH, HALF_WIDTH), (-HALF_LENGTH, HALF_WIDTH), (-HALF_LENGTH, POST)]
        world.add_walls("boards", upper, [(x, -y) for x, y in upper], collide="ball")
        if not self.ai_red_agents:
            world.set_sides(["blue"], ["red"])

    def reset(self, world: World) -> None:
        for team in FORWARD:
            world.scatter(team, within=KICK_OFF, gap=3 * PLAYER_RADIUS)
            world[team].pos = mirrored(world[team].pos, team)

    def control(self, world: World, actions: Any) -> Any:
        return actions if self.ai_red_agents else {team: mirrored(actions[team], team) for team in self.groups}

    def observe(self, world: World) -> dict[str, Tensor]:
        return {team: self.view(world, team) for team in self.groups}

    def view(self, world: World, team: str) -> Tensor:
        me, to_ball = world[team], world.offset(team, "ball")
        ball = to_ball, shortened(to_ball, CLOSE), world["ball"].vel
        others = [world.offset(team, other, all_pairs=True) for other in (team, OPPONENT[team])]
        parts = me.pos, me.vel, *ball, *others, world[OPPONENT[team]].vel[:, None]
        return world.join(*(mirrored(part, team) for part in parts))

    def reward(self, world: World) -> dict[str, dict[str, tuple[float, Tensor]]]:
        return {team: self.terms(world, team) for team in self.groups}

    def terms(self, world: World, team: str) -> dict[str, tuple[float, Tensor]]:
        me, ball = world[team], world["ball"]
        goal = ball.pos.new_tensor([FORWARD[team] * HALF_LENGTH, 0.0])
        # How much nearer the ball is to that goal than to the other. What one team gains, the other loses.
        before, after = ((pos + goal).norm(dim=-1) - (pos - goal).norm(dim=-1) for pos in (ball.prev_pos, ball.pos))
        # Only the player's own move counts, or a good kick would be penalised.
        far, near = ((pos - ball.prev_pos).norm(dim=-1) for pos in (me.prev_pos, me.pos))
        return {
            "goal": (GOAL_REWARD, self.scored(world, team).float() - self.scored(world, OPPONENT[team]).float()),
            "progress": (self.pos_shaping_factor_ball_goal, (after - before)[:, 0] / 2),
            "approach": (self.pos_shaping_factor_agent_ball, far - near),
        }

    def scored(self, world: World, team: str) -> Tensor:
        """Bool ``[env]``: the whole ball is over the goal line that `team` attacks."""
        return FORWARD[team] * world["ball"].pos[:, 0, 0] > HALF_LENGTH + BALL_RADIUS

    def terminated(self, world: World) -> Tensor:
        return self.scored(world, "blue") | self.scored(world, "red")

    def success(self, world: World) -> Tensor:
        return self.scored(world, "blue")

    def info(self, world: World) -> dict[str, Tensor]:
        return {"scored": self.scored(world, "blue").float(), "conceded": self.scored(world, "red").float()}

    def draw(self, world: World, canvas: Canvas) -> None:
        square = torch.tensor([(1, 1), (-1, 1), (-1, -1), (1, -1)])
        canvas.polygon(square * torch.tensor([HALF_LENGTH, HALF_WIDTH]), "green", opacity=0.25)
        canvas.line((0, -HALF_WIDTH), (0, HALF_WIDTH), "white")
        canvas.disc((0, 0), 0.2, "white", fill=False)
        net = square * torch.tensor([RUN_OFF / 2, POST]) - torch.tensor([HALF_LENGTH + RUN_OFF / 2, 0])
        for team in FORWARD:
            canvas.polygon(mirrored(net, team), team, opacity=0.35)

    def heuristic(self, world: World) -> dict[str, Tensor]:
        """The script that plays red."""
        return {team: self.play(world, team) for team in self.groups}

    def red_script(self, world: World) -> Tensor:
        return mirrored(self.play(world, "red"), "red")

    def play(self, world: World, team: str) -> Tensor:
        """``[env, player, 2]`` N, in the team's frame. Roles are dealt anew in each step.

        The player best placed for it dribbles at the goal, the rearmost other keeps goal, and the rest wait upfield.
        """
        me, ball = world[team], world["ball"]
        pos, vel, ball_pos, ball_vel = (mirrored(part, team) for part in (me.pos, me.vel, ball.pos, ball.vel))
        soon = ball_pos + 0.15 * ball_vel  # [env, 1, 2] m: where the ball will be in 0.15 s
        goal = pos.new_tensor([HALF_LENGTH + RUN_OFF, 0.0])  # The back of the net. The team's own is at -goal.
        aim = shortened(goal - soon, REACH) / REACH  # a unit vector, while the ball is in play
        left = aim.flip(-1) * pos.new_tensor([-1.0, 1.0])
        ahead, across = (((pos - soon) * axis).sum(-1, keepdim=True) for axis in (aim, left))  # [env, player, 1] m

        # A player who is ahead of the ball goes round it, one who is off its line gets behind it, and then runs at it.
        wide = torch.where(across < 0, -1.5 * REACH, 1.5 * REACH) * (1 + ahead / REACH).clamp(0, 1)
        attack = soon + wide * left - (2 * across.abs()).clamp_max(1.5 * REACH) * aim
        defence = shortened(soon + goal, POST) - goal
        rows = torch.arange(len(me), device=world.device)[:, None] - (len(me) - 1) / 2  # [player, 1]
        support = (soon + goal) / 2 + rows * pos.new_tensor([0.0, 3 * PLAYER_RADIUS])

        attacks = least((pos - soon + REACH * aim).norm(dim=-1, keepdim=True) + ahead.clamp_min(0))
        defends = least((pos + goal).norm(dim=-1, keepdim=True).masked_fill(attacks, torch.inf))
        target = attack.where(attacks, defence.where(defends, support))
        wanted = shortened(6 * (target - pos) + attacks * ball_vel, TOP_SPEED)  # m/s
        return shortened(wanted / TOP_SPEED + 5 * (wanted - vel), 1.0)


def mirrored(vectors: Tensor, team: str) -> Tensor:
    """``[..., 2]``: from the world's frame to the one in which `team` attacks along +x, or back."""
    return vectors * vectors.new_tensor([FORWARD[team], 1.0])


def shortened(vectors: Tensor, most: float) -> Tensor:
    """``[..., 2]``: in the same directions, with lengths of at most `most`."""
    lengths: Tensor = vectors.norm(dim=-1, keepdim=True)
    return vectors * (most / lengths.clamp_min(most))


def least(costs: Tensor) -> Tensor:
    """Bool ``[env, player, 1]``, like `costs`: true for the one player whose cost is least."""
    return torch.arange(costs.shape[1], device=costs.device)[:, None] == costs.argmin(1, keepdim=True)
