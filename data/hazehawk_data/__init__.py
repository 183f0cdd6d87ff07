"""Datasets, haze and low-light synthesis, the rendered flight, and scoring."""
