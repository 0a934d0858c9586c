"""A window that shows images and reads the keyboard."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

_AXES = (
    ((pygame.K_RIGHT, pygame.K_d), (pygame.K_LEFT, pygame.K_a)),
    ((pygame.K_UP, pygame.K_w), (pygame.K_DOWN, pygame.K_s)),
    ((pygame.K_q,), (pygame.K_e,)),
)


@dataclass(frozen=True)
class Keys:
    axes: tuple[int, ...] = (0, 0, 0)
    """Right, up and anticlockwise: 1, 0 or -1 each."""
    digit: int | None = None
    switch: bool = False
    restart: bool = False
    leave: bool = False


class Window(AbstractContextManager["Window"]):
    def __init__(self, fps: float) -> None:
        try:
            pygame.display.init()
            unseen = pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ
        except pygame.error:
            unseen = True
        if unseen:
            pygame.display.quit()
            raise ValueError("there is no display to open a window on. covey render writes a video without one")
        self._fps, self._clock = fps, pygame.time.Clock()
        self._screen: pygame.Surface | None = None

    def show(self, image: np.ndarray, title: str) -> Keys:
        """Waits out the frame. A key counts if it is down now, or was tapped since the last frame."""
        size = image.shape[1::-1]
        self._screen = self._screen or pygame.display.set_mode(size)
        self._screen.blit(pygame.image.frombuffer(image.tobytes(), size, "RGB"), (0, 0))
        pygame.display.set_caption(title)
        pygame.display.flip()
        self._clock.tick(self._fps)
        events = pygame.event.get()
        tapped, down = {event.key for event in events if event.type == pygame.KEYDOWN}, pygame.key.get_pressed()

        def held(*keys: int) -> bool:
            return any(key in tapped or down[key] for key in keys)

        return Keys(
            axes=tuple(held(*more) - held(*less) for more, less in _AXES),
            digit=next((digit for digit in range(10) if held(pygame.K_0 + digit)), None),
            switch=pygame.K_TAB in tapped,
            restart=pygame.K_r in tapped,
            leave=pygame.K_ESCAPE in tapped or any(event.type == pygame.QUIT for event in events),
        )

    def __exit__(self, *_: object) -> None:
        pygame.display.quit()
