"""The forks of Darknet that jdl can follow. The first is the default."""

DIALECTS = ("alexeyab", "pjreddie")
