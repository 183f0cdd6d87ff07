"""LHD, reduced: HazeGen and DiffDehaze as small diffusion models of pixels."""
