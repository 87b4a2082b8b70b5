"""Frames are resized before they are batched, with any number of decoder threads."""

import numpy as np
import pytest
import torch
from numbered_videos import write

from surgnb.video.loader import map_decoded_batches, resize_frame
from surgnb.video.sources import open_source


@pytest.fixture(params=[1, 2])
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.parametrize("length", [40, 140])
def test_batches_contain_resized_frames(tmp_path, thread_count, length):
    source = open_source(write(tmp_path / "a.mp4", range(length), fps=1, options={"g": "10"}))
    times, size = source.get_sample_times(), (20, 28)
    expected = np.stack([resize_frame(frame, size) for frame in source.read(times)])
    resized = np.concatenate(list(map_decoded_batches(source, times, np.stack, 32, size)))
    np.testing.assert_array_equal(resized, expected)
    np.testing.assert_array_equal([resize_frame(frame, size) for frame in resized], expected)
