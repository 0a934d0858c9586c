"""Pictures, videos, a window and plots. Nothing here needs a display or OpenGL, but for the window itself."""
