"""The rules of a battle. Along a ``unit`` axis the allies come first, and then the enemies."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from covey.core.picture import Canvas
from covey.scenarios.cooperative import Cooperative
from covey.scenarios.smax import enemy, starts
from covey.scenarios.smax.units import FIRST_ATTACK, LETTERS, MARINE, STOP, UnitTraits, heading, length, pushed_apart
from covey.sim import Blueprint, World, option

PerType: TypeAlias = tuple[float, float, float, float, float, float]
"""For a marine, a marauder, a stalker, a zealot, a zergling and a hydralisk."""


@dataclass(kw_only=True)
class Battle(Cooperative):
    """A team of units fights a scripted one, by the rules of JaxMARL's SMAX.

    Observation: 13 numbers for each other ally and then each enemy, all zero unless it is in sight; then 10 of its own.
    Actions: north, east, south, west, stop, and an attack on each enemy. A dead unit sees zeros, and can only stop.
    All earn the share of the enemy's health that was lost, and a bonus for a win, which is a success.
    """

    max_steps = 101  # JaxMARL checks its limit of 100 before it counts the step.

    num_allies: int = option(5, "how many units the agents play", least=1, most=40)
    num_enemies: int = option(5, "how many units the script plays", least=1, most=40)
    unit_types: tuple[int, ...] | None = option(
        None, "of the allies and then the enemies; by default all are marines", least=0, most=len(LETTERS) - 1
    )
    smacv2_unit_type_generation: bool = option(False, "draw the types for each episode, the same for both teams")
    smacv2_position_generation: bool = option(False, "start surrounded, surrounding or mirrored, not face to face")
    map_width: float = option(32.0, "in map units", least=8)
    map_height: float = option(32.0, "in map units", least=8)
    world_steps_per_env_step: int = option(8, "how many substeps an action lasts", least=1, most=32)
    time_per_step: float = option(1 / 16, "s: the length of a substep", above=0)
    see_enemy_actions: bool = option(True, "observations hold the enemies' last actions")
    walls_cause_death: bool = option(True, "a unit that touches the edge of the map dies")
    attack_mode: Literal["closest", "random"] = option("closest", "how an enemy picks a new target")
    enemy_shoots: bool = option(True, "if not, the enemies only follow")
    won_battle_bonus: float = option(1.0, "the reward for a win")
    use_self_play_reward: bool = option(False, "damage earns nothing, and a defeat costs what a win earns")
    unit_type_velocities: PerType = option((3.15, 2.25, 4.13, 3.15, 4.13, 3.15), "map units a second", least=0)
    unit_type_attacks: PerType = option((9.0, 10.0, 13.0, 8.0, 5.0, 12.0), "the health that a shot takes", least=0)
    unit_type_attack_ranges: PerType = option((5.0, 6.0, 6.0, 2.0, 2.0, 5.0), "between centres", least=0)
    unit_type_sight_ranges: PerType = option((9.0, 10.0, 10.0, 9.0, 8.0, 9.0), "between centres", above=0)
    unit_type_radiuses: PerType = option((0.375, 0.5625, 0.625, 0.5, 0.375, 0.625), "in map units", least=0)
    unit_type_health: PerType = option((45.0, 125.0, 160.0, 150.0, 35.0, 80.0), "at the start", above=0)
    unit_type_weapon_cooldowns: PerType = option((0.61, 1.07, 1.87, 0.86, 0.5, 0.59), "s between shots", above=0)

    @property
    def num_units(self) -> int:
        return self.num_allies + self.num_enemies

    def build(self, world: Blueprint) -> None:
        units = self.num_units
        if self.unit_types is not None and self.smacv2_unit_type_generation:
            raise ValueError("smacv2_unit_type_generation draws the types, so unit_types must be None")
        if self.unit_types is not None and len(self.unit_types) != units:
            raise ValueError(f"unit_types needs one for each of the {units} allies and enemies, got {self.unit_types}")
        super().build(world)
        view = (0.0, self.map_width), (0.0, self.map_height)
        world.configure(view=view, dt=self.time_per_step * self.world_steps_per_env_step)
        world.add_agents("agents", self.num_allies, action_space=spaces.Discrete(FIRST_ATTACK + self.num_enemies))
        world.remember("types", units, dtype=torch.int64, initial=self.unit_types or MARINE)
        world.remember("pos", (units, 2))
        world.remember("health", units)
        world.remember("cooldown", units)  # s until it can shoot. It goes on falling below zero.
        world.remember("actions", units, dtype=torch.int64, initial=STOP)  # the latest
        world.remember("goals", (self.num_enemies, 2))  # where an enemy heads while it sees nobody
        world.remember("targets", self.num_enemies, dtype=torch.int64, initial=-1)  # counted from the last ally
        world.remember("damage")  # the share of the enemy's health that the latest step took

    def reset(self, world: World) -> None:
        memory, size, allies, enemies = world.memory, self._size(world), self.num_allies, self.num_enemies
        if self.smacv2_unit_type_generation:
            drawn = world.integers(allies, below=len(LETTERS))
            memory["types"] = torch.cat([drawn, functional.pad(drawn, (0, enemies), value=MARINE)[:, :enemies]], 1)
        traits = self._traits(world)
        place = starts.smacv2 if self.smacv2_position_generation else starts.face_to_face
        memory["health"] = traits.full_health
        memory["pos"] = pushed_apart(place(world, allies, enemies, size), traits.radius, memory["health"] > 0)
        memory["goals"] = size - memory["pos"][:, allies:]

    def advance(self, world: World, actions: Tensor) -> None:
        memory, size, traits, dt = world.memory, self._size(world), self._traits(world), self.time_per_step
        memory["actions"] = torch.cat([actions, self._enemy_actions(world, traits)], 1)
        stride, (attacks, target) = heading(memory["actions"]) * traits.speed[..., None] * dt, self._attacks(world)
        pos, health, cooldown = memory["pos"], memory["health"], memory["cooldown"]
        for dice in self.reload_dice(world).unbind(1):
            alive = health > 0
            in_reach = length(pos.gather(1, target[..., None].expand(-1, -1, 2)) - pos) < traits.reach
            fires = attacks & alive & alive.gather(1, target) & in_reach & (cooldown <= 0)
            cooldown = torch.where(fires, traits.reload + (3 * dice - 1) * dt, cooldown - dt)
            health = health.scatter_add(1, target, -traits.damage * fires).clamp_min(0)
            pos = (pos + stride).clamp_min(0).minimum(size).where(alive[..., None], pos)
            if self.walls_cause_death:
                health = health.where(((pos > 0) & (pos < size)).all(-1), 0.0)
            pos = pushed_apart(pos, traits.radius, health > 0)
        memory["damage"] = ((memory["health"] - health) / traits.full_health)[:, self.num_allies :].mean(1)
        memory["pos"], memory["health"], memory["cooldown"] = pos, health, cooldown

    def reload_dice(self, world: World) -> Tensor:
        """``[env, substep, unit]``, uniform from 0 to 1: a cooldown is up to one substep shorter, or two longer."""
        return world.uniform(self.world_steps_per_env_step, self.num_units)

    def enemy_dice(self, world: World) -> Tensor:
        """``[env, 2, enemy]``, uniform from 0 to 1: whom each would shoot at random, and whom it would chase."""
        return world.uniform(2, self.num_enemies)

    def observe(self, world: World) -> Tensor:
        memory, traits, allies = world.memory, self._traits(world), self.num_allies
        pos, actions, alive = memory["pos"], memory["actions"], memory["health"] > 0
        health, kind = (memory["health"] / traits.full_health)[..., None], self._kinds(world)
        cooldown = (memory["cooldown"] / traits.reload).clamp(0, 1)[..., None]
        is_ally = torch.arange(self.num_units, device=world.device) < allies
        attack = actions.where(actions >= FIRST_ATTACK, 0) / (STOP + torch.where(is_ally, self.num_enemies, allies))
        did = torch.cat([heading(actions), attack[..., None]], -1)
        did = did if self.see_enemy_actions else did.where(is_ally[:, None], 0.0)
        others = actions.new_tensor([[j for j in range(self.num_units) if j != i] for i in range(allies)])
        offsets, sight = pos[:, others] - pos[:, :allies, None], traits.sight[:, :allies, None]  # [env, ally, other]
        visible = ((length(offsets) < sight) & alive[:, others] & alive[:, :allies, None])[..., None]
        seen = health[:, others], offsets / sight[..., None], torch.cat([did, cooldown, kind], -1)[:, others]
        own = torch.cat([health, pos / self._size(world), cooldown, kind], -1).where(alive[..., None], 0.0)
        return world.join(torch.cat(seen, -1).where(visible, 0.0), own[:, :allies])

    def action_mask(self, world: World) -> Tensor:
        pos, alive, allies = world.memory["pos"], world.memory["health"] > 0, self.num_allies
        in_reach = length(pos[:, None, allies:] - pos[:, :allies, None]) < self._traits(world).reach[:, :allies, None]
        lives = alive[:, :allies, None]
        return torch.cat([*[lives] * STOP, torch.ones_like(lives), in_reach & lives & alive[:, None, allies:]], -1)

    def state(self, world: World) -> Tensor:
        memory = world.memory
        health = (memory["health"] / self._traits(world).full_health)[..., None]
        units = torch.cat([health, memory["pos"], memory["cooldown"][..., None], self._kinds(world)], -1)
        teams = (torch.arange(self.num_units, device=world.device) >= self.num_allies).expand(world.num_envs, -1)
        return torch.cat([units.where(health > 0, 0.0).flatten(1), teams.float(), memory["types"].float()], -1)

    def reward(self, world: World) -> dict[str, Tensor]:
        allies_live, enemies_live = self._survivors(world)
        win = self.won_battle_bonus * (allies_live & ~enemies_live)
        if self.use_self_play_reward:
            return {"win": win, "defeat": -self.won_battle_bonus * (enemies_live & ~allies_live)}
        return {"damage": world.memory["damage"], "win": win}

    def team_reward(self, world: World) -> Tensor:
        return torch.stack(list(self.reward(world).values())).sum(0)

    def terminated(self, world: World) -> Tensor:
        allies_live, enemies_live = self._survivors(world)
        return ~(allies_live & enemies_live)

    def success(self, world: World) -> Tensor:
        allies_live, enemies_live = self._survivors(world)
        return allies_live & ~enemies_live

    def draw(self, world: World, canvas: Canvas) -> None:
        traits, (attacks, target) = self._traits(world), self._attacks(world)
        pos, radius, health = world.memory["pos"][0], traits.radius[0], (world.memory["health"] / traits.full_health)[0]
        alive = health > 0
        shoots = attacks[0] & alive & alive[target[0]] & (length(pos[target[0]] - pos) < traits.reach[0])
        for team, color in ((slice(self.num_allies), "blue"), (slice(self.num_allies, None), "red")):
            canvas.line(pos[team], pos[target[0]][team], color, opacity=0.5 * shoots[team])
            canvas.disc(pos[team], radius[team], color, opacity=torch.where(alive[team], 1.0, 0.12))
        left, across = pos + radius[:, None] * torch.tensor([-1.0, 1.0]), torch.stack([2 * radius, 0 * radius], -1)
        left[:, 1] += 0.25
        canvas.line(left, left + across, "grey", opacity=alive.float(), width=3)
        canvas.line(left, left + across * health[:, None], "green", opacity=alive.float(), width=3)
        for unit in alive.nonzero()[:, 0]:
            canvas.text(pos[unit], LETTERS[world.memory["types"][0, unit]], "white")

    def _size(self, world: World) -> Tensor:
        return torch.tensor([self.map_width, self.map_height], device=world.device)

    def _traits(self, world: World) -> UnitTraits:
        tables = (
            self.unit_type_velocities,
            self.unit_type_attacks,
            self.unit_type_attack_ranges,
            self.unit_type_sight_ranges,
            self.unit_type_radiuses,
            self.unit_type_health,
            self.unit_type_weapon_cooldowns,
        )
        return UnitTraits(*(torch.tensor(table, device=world.device)[world.memory["types"]] for table in tables))

    def _kinds(self, world: World) -> Tensor:
        """``[env, unit, type]``: one-hot."""
        return (world.memory["types"][..., None] == torch.arange(len(LETTERS), device=world.device)).float()

    def _survivors(self, world: World) -> tuple[Tensor, Tensor]:
        """Bool ``[env]``: whether any ally lives, and whether any enemy does."""
        alive = world.memory["health"] > 0
        return alive[:, : self.num_allies].any(1), alive[:, self.num_allies :].any(1)

    def _attacks(self, world: World) -> tuple[Tensor, Tensor]:
        """``[env, unit]``: whether its latest action was an attack, and if so, on which unit."""
        actions, allies = world.memory["actions"], self.num_allies
        chosen = (actions - FIRST_ATTACK).clamp_min(0)
        return actions >= FIRST_ATTACK, torch.cat([allies + chosen[:, :allies], allies - 1 - chosen[:, allies:]], 1)

    def _enemy_actions(self, world: World, traits: UnitTraits) -> Tensor:
        """``[env, enemy]``. An enemy counts the allies from the last to the first."""
        memory, allies = world.memory, self.num_allies
        pos, alive, (shot_dice, chase_dice) = memory["pos"], memory["health"] > 0, self.enemy_dice(world).unbind(1)
        offsets = pos[:, None, :allies].flip(2) - pos[:, allies:, None]  # [env, enemy, ally, 2]
        distance, both_live = length(offsets), alive[:, None, :allies].flip(2) & alive[:, allies:, None]
        in_sight = both_live & (distance < traits.sight[:, allies:, None])
        in_reach = in_sight & (distance < traits.reach[:, allies:, None])
        dice = shot_dice if self.attack_mode == "random" else None
        memory["targets"] = targets = enemy.choose_targets(distance, in_reach, memory["targets"], dice)
        moves = enemy.choose_moves(offsets, in_sight, memory["goals"] - pos[:, allies:], chase_dice)
        return (FIRST_ATTACK + targets).where(targets >= 0, moves) if self.enemy_shoots else moves
