"""Bringing any picture to 8 bits, one size, and one or three channels."""

import numpy as np
from PIL import Image, ImageOps

GREY_MODES = {"1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N"}


def conform(image: Image.Image, size: tuple[int, int], channels: int) -> np.ndarray:
    """As (height, width, channels). The image is scaled to cover `size` and cropped at its centre."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    height, width = size
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image, dtype=np.float32)
    full_scale = 1.0 if image.mode == "F" else 65535.0
    if not (values.min() >= 0 and values.max() <= full_scale):
        raise ValueError(f"its values lie outside 0 to {full_scale:g}")
    return Image.fromarray(np.rint(values * (255 / full_scale)).astype(np.uint8))


def conform_chunk(images: np.ndarray, size: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    size = size or images.shape[1:3]
    channels = channels or (1 if images.shape[3] == 1 else 3)
    if images.shape[1:] == (*size, channels):
        return images
    pictures = (Image.fromarray(image[..., 0] if image.shape[2] == 1 else image) for image in images)
    return np.stack([conform(picture, size, channels) for picture in pictures])
