"""The forks of Darknet that jdl can follow. The first is the default."""

DIALECTS = ("alexeyab", "pjreddie")
WARM_UP_IMAGES = 12800  # for so many, both draw the boxes of a [region] head to their anchors
