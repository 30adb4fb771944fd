"""Draws plain receipts with known totals: as PNGs, as JPEGs that EXIF turns, and as scanned PDFs.

python benchmarks/receipts.py FOLDER [COUNT]
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SHOPS = ("CORNER MARKET", "HARBOUR CAFE", "NORTH BAKERY", "GREEN GROCER", "STATION KIOSK")
GOODS = ("Bread", "Milk", "Coffee", "Apples", "Cheese", "Rice", "Soap", "Tea", "Eggs", "Juice")
# For an orientation in EXIF, how a camera that was held so stores the upright scene.
STORED = {
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def receipt(seed: int) -> tuple[Image.Image, float]:
    rng, font = random.Random(seed), ImageFont.load_default(26)
    prices = {name: rng.randint(80, 2400) / 100 for name in rng.sample(GOODS, rng.randint(3, 6))}
    total = round(sum(prices.values()), 2)
    image = Image.new("L", (400, 600), 252)
    draw = ImageDraw.Draw(image)
    draw.text((200, 50), rng.choice(SHOPS), 0, ImageFont.load_default(32), anchor="mm")
    draw.text((200, 95), f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}", 0, font, "mm")
    for line, (name, price) in enumerate([*prices.items(), ("TOTAL", total)]):
        y = 150 + 42 * line + (30 if name == "TOTAL" else 0)
        draw.text((36, y), name, 0, font)
        draw.text((364, y), f"{price:.2f}", 0, font, anchor="ra")
    draw.line((36, y - 16, 364, y - 16), 0, 2)
    draw.text((200, 550), "Thank you", 0, font, anchor="mm")
    return image, total


def write(folder: Path, count: int) -> dict[str, float]:
    """Gives each file's total."""
    folder.mkdir(parents=True, exist_ok=True)
    totals = {}
    for seed in range(count):
        image, total = receipt(seed)
        if seed % 10 == 2:
            image.save(folder / (name := f"{seed:02}.pdf"), quality=90)
        elif seed % 2:
            (exif := Image.Exif())[0x0112] = turn = [*STORED][seed % 3]
            image.transpose(STORED[turn]).save(folder / (name := f"{seed:02}.jpg"), exif=exif)
        else:
            image.save(folder / (name := f"{seed:02}.png"), optimize=True)
        totals[name] = total
    return totals


if __name__ == "__main__":
    print(write(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 20))
