"""`surgnb phase stream` on synthetic streams, from pipes and from servers that the tests start on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import pytest
from numbered_videos import number_of, picture, write
from PIL import Image

from surgnb.video.live import iter_live_frames


def encode_clip(directory, numbers, start=0):
    return write(directory / "clip.ts", numbers, start=start, options={"g": "25", "bf": "0"}).read_bytes()


@contextmanager
def run_server(*handlers):
    """Yield the port of a loopback server that passes one connection to each of `handlers`, and then stops listening."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        with listener, suppress(OSError):
            for handle_connection in handlers:
                with listener.accept()[0] as connection:
                    handle_connection(connection)

    threading.Thread(target=serve, daemon=True).start()
    with listener:
        yield listener.getsockname()[1]


def make_sender(data, delay=0.0, linger=0.0):
    def handle_connection(connection):
        time.sleep(delay)
        connection.sendall(data)
        time.sleep(linger)

    return handle_connection


def make_http_responder(status_line, body=b""):
    def handle_connection(connection):
        connection.recv(4096)
        connection.sendall(f"HTTP/1.1 {status_line}\r\nConnection: close\r\n\r\n".encode() + body)

    return handle_connection


@pytest.fixture
def run_stream(surgnb, phase_model):
    """Return a function that runs the command. Its outcome has the parsed `lines`, and the times of the `stale` ones."""

    def run(source, *options):
        outcome = surgnb("phase", "stream", phase_model, source, *options)
        outcome.lines = [json.loads(line) for line in outcome.out.splitlines()]
        outcome.stale = [line["time"] for line in outcome.lines if line.get("stale")]
        return outcome

    return run


def test_dropped_connection_warns_and_fails_after_default_timeout(run_stream, tmp_path):
    with run_server(make_sender(encode_clip(tmp_path, range(100)))) as port:
        outcome = run_stream(f"tcp://127.0.0.1:{port}")
    assert outcome.refused("no frame for 30 s")
    assert "dropped" in outcome.err and len(outcome.lines) == 4


def test_stalled_stream_warns_and_times_out(run_stream, tmp_path):
    with run_server(make_sender(encode_clip(tmp_path, range(100)), linger=60)) as port:
        outcome = run_stream(f"tcp://127.0.0.1:{port}", "--timeout", 3)
    assert outcome.refused("the stream is lost")
    assert "stalled" in outcome.err and "Computing on" in outcome.err and len(outcome.lines) == 4


def test_stalled_pipe_times_out_and_process_exits(phase_model, tmp_path):
    command = [sys.executable, "-m", "surgnb", "phase", "stream", phase_model, "-", "--timeout", "3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(encode_clip(tmp_path, range(100)))
        process.stdin.flush()
        assert process.wait(120) == 2
        assert b"the stream is lost" in process.stderr.read() and len(process.stdout.readlines()) == 4


@pytest.mark.parametrize("start", [0, 90_000])
def test_reconnection_resumes_at_wall_clock_time(run_stream, tmp_path, start):
    first, second = encode_clip(tmp_path, range(100), start=500), encode_clip(tmp_path, range(100), start=start)
    with run_server(make_sender(first), make_sender(second, delay=2.5)) as port:
        outcome = run_stream(f"tcp://127.0.0.1:{port}", "--timeout", 8)
    assert outcome.refused("the stream is lost") and "is back" in outcome.err
    assert [line["time"] for line in outcome.lines] == list(range(len(outcome.lines)))
    assert outcome.stale[:2] == [5, 6] and len(outcome.lines) - len(outcome.stale) == 9


def test_stall_before_disconnection_counts_as_elapsed_time(run_stream, tmp_path):
    data = encode_clip(tmp_path, range(100))
    with run_server(make_sender(data, linger=3.5), make_sender(data)) as port:
        outcome = run_stream(f"tcp://127.0.0.1:{port}", "--timeout", 6)
    assert outcome.stale[:2] == [5, 6]


def write_to_pipe(directory, data):
    os.mkfifo(directory / "pipe")
    threading.Thread(target=(directory / "pipe").write_bytes, args=[data], daemon=True).start()
    return directory / "pipe"


@pytest.mark.parametrize("start", [0, 90_500])
def test_timestamp_jump_adds_no_samples(run_stream, tmp_path, start):
    outcome = run_stream(
        write_to_pipe(
            tmp_path, encode_clip(tmp_path, range(110), start=500) + encode_clip(tmp_path, range(110), start=start)
        )
    )
    assert (outcome.status, len(outcome.lines)) == (0, 9)
    assert "clock jumped" in outcome.err


def test_gap_is_stale_for_file_directory_and_pipe(run_stream, tmp_path):
    data = encode_clip(tmp_path, [*range(76), *range(1100, 1200)])
    (tmp_path / "frames").mkdir()
    for second in *range(4), *range(44, 48):
        Image.fromarray(picture(second)).save(tmp_path / f"frames/{second}.png")
    for source in [tmp_path / "clip.ts"], [tmp_path / "frames", "--fps", 1], [write_to_pipe(tmp_path, data)]:
        outcome = run_stream(*source)
        assert (outcome.status, len(outcome.lines), outcome.stale) == (0, 48, list(range(4, 44)))


@pytest.mark.parametrize("fraction", [1, 0.7])
def test_truncated_download_fails(run_stream, tmp_path, fraction):
    data = encode_clip(tmp_path, range(200))
    sent = data[: int(fraction * len(data)) // 188 * 188]
    with run_server(make_http_responder(f"200 OK\r\nContent-Length: {len(data)}", sent)) as port:
        outcome = run_stream(f"http://127.0.0.1:{port}/live")
    assert outcome.status == (0 if fraction == 1 else 2)
    assert len(outcome.lines) == 8 if fraction == 1 else 0 < len(outcome.lines) < 8


@pytest.mark.parametrize(
    "address",
    [
        "http://admin:SECRET@{}/live",
        "http://admin:a@SECRET@{}/live",
        "http://{}/SECRET/live?token=SECRET",
        "rtsp://admin:SECRET@{}/live",
        "srt://{}?passphrase=SECRET",
    ],
)
def test_address_credentials_are_redacted(run_stream, address):
    with run_server(make_http_responder("404 Not Found")) as port:
        outcome = run_stream(address.format(f"127.0.0.1:{port}"))
    assert outcome.status == 2 and "SECRET" not in outcome.err and f"127.0.0.1:{port}" in outcome.err


def test_file_reader_redacts_address_credentials():
    from surgnb import InputError, read_frames
    from surgnb.video.codec.containers import redact_address

    with pytest.raises(InputError, match="stream address") as raised:
        read_frames("rtsp://admin:SECRET@127.0.0.1/live")
    assert "SECRET" not in str(raised.value)
    for text in "rtsp://admin:SECRET/a@host/", "http://host/?token=a@SECRET", "rtsp://admin:SECRET":
        assert "SECRET" not in redact_address(text)


def test_srt_scheme_is_rejected_with_advice(run_stream):
    with run_server(make_sender(b"")) as port:
        assert run_stream(f"srt://127.0.0.1:{port}").refused("Pipe it in")


@pytest.mark.parametrize(("scheme", "format"), [("rtp", "rtp_mpegts"), ("udp", "mpegts")])
def test_mpegts_over_udp_and_rtp(run_stream, tmp_path, scheme, format):
    encode_clip(tmp_path, range(400))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{probe.getsockname()[1]}"

    def send():
        with av.open(str(tmp_path / "clip.ts")) as source, av.open(address, "w", format=format) as target:
            video = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = video
                    target.mux(packet)
                    time.sleep(0.02)

    sender = threading.Thread(target=send)
    sender.start()
    outcome = run_stream(f"{address}?localaddr=127.0.0.1", "--timeout", 6)
    sender.join()
    assert outcome.refused("the stream is lost") and len(outcome.lines) >= 3


@pytest.mark.parametrize("timeout", ["0", "-1", "nan"])
def test_timeout_must_be_positive(run_stream, tmp_path, timeout):
    assert run_stream(write_to_pipe(tmp_path, b""), "--timeout", timeout).refused("timeout")


@pytest.mark.parametrize(("fps", "expected"), [(5, [0, 5, 10, 15]), ("10/1", [0, 10])])
def test_fps_sets_the_frame_rate_of_a_capture_format(fps, expected, tmp_path):
    """FFmpeg's mjpeg input takes the same `framerate` option as avfoundation, dshow and v4l2."""
    path = write(tmp_path / "camera.mjpeg", range(20), codec="mjpeg", pixels="yuvj420p")
    assert [number_of(frame) for frame in iter_live_frames(str(path), Fraction(1), "mjpeg", fps=fps)] == expected
