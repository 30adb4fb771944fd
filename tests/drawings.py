"""Pictures and PDFs for tests, drawn from a seed."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def photo(width, height, seed=0):
    """Blobs of colour with grain, so that a wrong resampler or a swapped axis shows."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 236, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) + rng.integers(0, 20, (height, width, 3), np.uint8))


def sign(text, colour="red", size=(640, 480)):
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((220, 40, 420, 240), fill=colour)
    draw.text((size[0] / 2, 350), text, "black", ImageFont.load_default(72), anchor="mm")
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{encoded(data)}"


def scan(*pages):
    return saved(pages[0], "PDF", save_all=True, append_images=pages[1:])


def typeset(*pages, annotations=(), over_picture=False):
    """A PDF with one line of real text on each page, and the `annotations` on each."""
    marks = " ".join(f"{4 + 2 * len(pages) + i} 0 R" for i in range(len(annotations)))
    picture = "q 595 0 0 842 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q " * over_picture
    kids = " ".join(f"{4 + 2 * i} 0 R" for i in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [{marks}] >> >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for index, text in enumerate(pages):
        stream = f"{picture}BT /F 9 Tf 20 700 Td ({text}) Tj ET" if text else ""
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents {5 + 2 * index} 0 R "
            f"/Annots [{marks}] /Resources << /Font << /F 3 0 R >> >> >>",
            f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        ]
    objects += [f"<< /Type /Annot /Rect [20 600 200 620] {each} >>" for each in annotations]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()
