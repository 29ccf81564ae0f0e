"""python -m benchmarks.contact_sheet IMAGE OUTPUT

Draw IMAGE under all 70 conditions: one row per corruption, from clean to severity 5.
"""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from fusevqa.data.corruptions.conditions import CORRUPTIONS, SEVERITIES, Condition
from fusevqa.data.image_validation import validate_images
from fusevqa.data.images import ImageRef

_TILE_SIZE = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    (image,) = validate_images([ImageRef(str(args.image.parent), args.image.name)], "")
    width, height = ImageOps.contain(image.open(), (_TILE_SIZE, _TILE_SIZE)).size
    canvas = Image.new("RGB", (width * (1 + len(SEVERITIES)), height * len(CORRUPTIONS)))
    for row, name in enumerate(CORRUPTIONS):
        conditions = (Condition(name, severity) for severity in SEVERITIES)
        tiles = [image, *map(image.with_corruption, conditions)]
        for column, tile in enumerate(tiles):
            canvas.paste(tile.open().resize((width, height)), (column * width, row * height))
        ImageDraw.Draw(canvas).text(
            (4, row * height + 4), name, font_size=20, stroke_width=2, stroke_fill="black"
        )
    canvas.save(args.output, quality=90)


if __name__ == "__main__":
    main()
