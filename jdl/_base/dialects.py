"""The forks of Darknet that jdl can follow. The first is the default."""

DIALECTS = ("alexeyab", "pjreddie")
WARM_UP_IMAGES = 12800  # For this many images, both pull a [region] head's boxes towards their anchors.
