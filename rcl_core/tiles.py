"""Tile sizes. A tile is a block of consecutive rows that is processed at once, to bound memory use.

These values determine the order of floating-point sums, so changing one changes the rounding of results.
"""

TILE_ROW_COUNT = 4096  # for a tile of features
TILE_ELEMENT_COUNT = 2**22  # for a tile of logits or similarities, whose column count depends on the data set
