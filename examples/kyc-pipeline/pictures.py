"""Draws the documents and faces. They show nobody."""

import io
import random

from PIL import Image, ImageDraw


def png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def document() -> bytes:
    card = Image.new("RGB", (480, 300), "ivory")
    lines = ["SPECIMEN CARD", f"NO {random.randrange(10**8):08}", f"EXPIRES {random.randrange(2030, 2040)}"]
    ImageDraw.Draw(card).multiline_text((30, 40), "\n".join(lines), fill="black", font_size=40, spacing=30)
    return png(card)


def face() -> bytes:
    picture = Image.new("RGB", (256, 256), "lightblue")
    pen, apart = ImageDraw.Draw(picture), random.randrange(22, 40)
    pen.ellipse((48, 24, 208, 232), fill="tan")
    for side in (-apart, apart):
        pen.circle((128 + side, 104), 9, fill="black")
    pen.arc((92, 130, 164, 190), 20, 160, fill="brown", width=5)
    return png(picture)
