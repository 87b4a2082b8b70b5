"""The plain scripts that surgnb is timed against. They import nothing from it, and read the same saved model.

    python benchmarks/baselines.py careful|expert|expert-fp32|png|png-opencv|frames|features MODEL OUT.npy SOURCE...

`careful` is OpenCV's `grab` and batched eager fp32. `expert` is torchcodec, bfloat16 and channels-last.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

DEVICE, BATCH = ("cuda", 64) if torch.cuda.is_available() else ("cpu", 8)


class DenseOperA(nn.Module):
    """OperA as the paper prints it, with a T x T matrix in every layer."""

    def __init__(self, channels: int, phases: int, layers: int = 11) -> None:
        super().__init__()
        self.projection, self.head = nn.Linear(channels, 64), nn.Linear(64, phases)
        self.layers = nn.ModuleList(
            nn.ModuleDict({"linear": nn.Linear(64, 192), "norm": nn.LayerNorm(64)}) for _ in range(layers)
        )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and the first layer's n, for `(time, channels)` features."""
        x, mask, n = (
            self.projection(features),
            torch.ones(len(features), len(features), dtype=torch.bool, device=features.device).tril(),
            None,
        )
        for layer in self.layers:
            queries, keys, values = layer["linear"](x).chunk(3, -1)
            weights = (queries @ keys.T / 8).masked_fill(~mask, -torch.inf).softmax(-1)
            n = weights.sum(0) / mask.sum(0) if n is None else n
            x = layer["norm"](x + weights @ values)
        return self.head(x), n


def grabbed(recording: str) -> Iterator[np.ndarray]:
    """One frame a second. The others are decoded but never converted."""
    capture = cv2.VideoCapture(recording)
    step, number = round(capture.get(cv2.CAP_PROP_FPS)), 0
    while capture.grab():
        if number % step == 0:
            yield capture.retrieve()[1]
        number += 1


def through_png(recording: str) -> Iterator[np.ndarray]:
    """As TeCNO prepares a video: ffmpeg writes every frame to a 250 x 250 PNG, and one a second is read back."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["ffmpeg", "-v", "error", "-i", recording, "-vf", "scale=250:250", f"{folder}/%08d.png"], check=True
        )
        for path in sorted(Path(folder).iterdir())[:: round(cv2.VideoCapture(recording).get(cv2.CAP_PROP_FPS))]:
            yield cv2.imread(str(path))


def through_quick_png(recording: str) -> Iterator[np.ndarray]:
    """The same with OpenCV, which compresses less and writes faster."""
    capture, count = cv2.VideoCapture(recording), 0
    with tempfile.TemporaryDirectory() as folder:
        while (frame := capture.read()[1]) is not None:
            cv2.imwrite(f"{folder}/{count}.png", cv2.resize(frame, (250, 250)))
            count += 1
        for number in range(0, count, round(capture.get(cv2.CAP_PROP_FPS))):
            yield cv2.imread(f"{folder}/{number}.png")


def part(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def from_folder(folder: str) -> Iterator[np.ndarray]:
    """A folder with one picture for each second."""
    return (cv2.imread(str(path)) for path in sorted(Path(folder).iterdir()))


def small_batches(frames: Iterator[np.ndarray]) -> Iterator[Tensor]:
    """OpenCV's BGR frames as batches of RGB at the backbone's size."""
    small = (cv2.resize(frame, (224, 224), interpolation=cv2.INTER_AREA) for frame in frames)
    while batch := [cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for frame in islice(small, BATCH)]:
        yield torch.from_numpy(np.stack(batch)).to(DEVICE).permute(0, 3, 1, 2).contiguous()


def with_torchcodec(recording: str) -> Iterator[Tensor]:
    """Batches in channels-last. The decoder seeks, has every core, and reads the next batch while the backbone works."""
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(recording, seek_mode="approximate", num_ffmpeg_threads=0)
    times = np.arange(decoder.metadata.begin_stream_seconds, decoder.metadata.end_stream_seconds).tolist()

    def read(start: int) -> Tensor:
        frames = decoder.get_frames_played_at(times[start : start + BATCH]).data
        return nn.functional.interpolate(frames, (224, 224), mode="bilinear", antialias=True)

    with ThreadPoolExecutor(1) as pool:
        yield from (batch.to(DEVICE) for batch in pool.map(read, range(0, len(times), BATCH)))


@torch.inference_mode()
def run(how: str, model: Path, sources: list[str]) -> Tensor:
    """Each sample's pooled features or, from the cell heads, its phase. The temporal model is left out, which saves time."""
    config, weights = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors", DEVICE)
    backbone = timm.create_model(config["backbone"]["architecture"], num_classes=0).eval().to(DEVICE)
    backbone.load_state_dict(part(weights, "backbone.network."))
    dtype = torch.bfloat16 if how == "expert" else torch.float32
    if how.startswith("expert"):
        backbone.to(dtype, memory_format=torch.channels_last)
    mean, std = (torch.tensor(config["backbone"][name], device=DEVICE).view(3, 1, 1) for name in ("mean", "std"))
    cells, rows = part(weights, "model.cells."), []
    heads = [part(cells, f"members.{number}.") for number in range(config["layout"]["cells"]["members"])]
    for source in sources:
        for pixels in with_torchcodec(source) if how.startswith("expert") else small_batches(READERS[how](source)):
            last, [maps] = backbone.forward_intermediates(((pixels / 255 - mean) / std).to(dtype), [-2])
            pooled = backbone.forward_head(last)
            rows.append(pooled if how == "features" else phases(maps, cells, heads, len(config["phase_names"])))
    return torch.cat(rows).cpu()


def phases(maps: Tensor, cells: dict[str, Tensor], heads: list[dict[str, Tensor]], count: int) -> Tensor:
    """The phase that the cell heads give each of a batch of maps."""
    standard = ((maps.flatten(2).mT - cells["mean"]) * cells["scale"]).to(maps.dtype)
    logits = 0
    for head in heads:
        responses = standard @ head["detectors.weight"].T.to(maps.dtype)
        strongest = (responses.amax(1) + head["detectors.bias"]).relu()
        logits = logits + strongest @ head["classifier.weight"].T + head["classifier.bias"]
    return logits[:, :count].argmax(1)


READERS = {
    "careful": grabbed,
    "png": through_png,
    "png-opencv": through_quick_png,
    "frames": from_folder,
    "features": grabbed,
}

if __name__ == "__main__":
    how, model, out, *sources = sys.argv[1:]
    np.save(out, run(how, Path(model), sources))
