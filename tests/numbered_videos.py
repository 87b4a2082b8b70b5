"""Videos in which each frame encodes its number, as 12 black or white blocks in a grid of 4 by 6."""

from fractions import Fraction

import av
import numpy as np

RED = (200, 40, 40)  # fills the lower half


def picture(number, height=64, width=96):
    """Return an RGB frame that encodes the 12-bit `number`."""
    blocks = np.full((24, 3), RED, np.uint8)
    blocks[:12] = [[255 * (number >> (11 - bit) & 1)] for bit in range(12)]
    return blocks.reshape(4, 6, 3).repeat(height // 4, axis=0).repeat(width // 6, axis=1)


def number_of(frame):
    """Decode the number that `picture` encoded in `frame`."""
    height, width = frame.shape[:2]
    blocks = [
        frame[int((bit // 6 + 0.5) * height / 4), int((bit % 6 + 0.5) * width / 6)].mean() > 128 for bit in range(12)
    ]
    return sum(int(white) << (11 - bit) for bit, white in enumerate(blocks))


def write(
    path,
    numbers,
    fps=25,
    codec="libx264",
    options=None,
    pixels="yuv420p",
    start=0,
    size=(64, 96),
    prepare=None,
    muxer=None,
):
    """Write a video with frame n of `numbers` at (n + start) / fps seconds. `prepare` may modify each frame before encoding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path.absolute()), "w", container_options=muxer or {}) as container:
        container.metadata["title"] = "PATIENT-NAME"
        stream = container.add_stream(
            codec, rate=Fraction(fps), height=size[0], width=size[1], pix_fmt=pixels, options=options or {}
        )
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(picture(number, *size))
            frame = prepare(frame, stream) if prepare else frame
            frame.pts, frame.time_base = number + start, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
