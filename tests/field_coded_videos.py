"""Field-coded H.264 (PAFF), which no free encoder writes. Each macroblock is uncompressed (I_PCM)."""

import io
from fractions import Fraction

import av

FIRST_LUMA = 30  # frame k has the luma FIRST_LUMA + k % 200


def encode_golomb(*values):
    return "".join(f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1) for value in values)


def pack_bits(bits):
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


def build_nal_unit(header, payload):
    return b"\0\0\0\1" + bytes([header]) + payload


def build_parameter_sets():
    """Return a High profile SPS with a scaling list and a 6-bit frame_num, for 16 x 32 at 25 fps, and its PPS."""
    high_profile = encode_golomb(1, 0, 0) + "01" + "1" + encode_golomb(*[1] * 16) + "0" * 7
    timing = "1" + "0000" + "1" + f"{1:032b}{50:032b}" + "1" + "0000"
    sps = encode_golomb(0) + high_profile + encode_golomb(2, 2, 2) + "0" + encode_golomb(0, 0) + "0010" + timing
    escaped = bytearray()
    for byte in pack_bits(sps + "1"):
        escaped += bytes([3, byte] if escaped.endswith(b"\0\0") and byte < 4 else [byte])
    pps = encode_golomb(0, 0) + "00" + encode_golomb(0, 0, 0) + "000" + encode_golomb(0, 0, 0) + "000" + "1"
    return build_nal_unit(0x67, bytes([100, 0, 30]) + escaped) + build_nal_unit(0x68, pack_bits(pps))


def build_picture(number, field, is_idr, gop_size):
    """Return the access unit of frame `number`. `field` is "10" (top), "11" (bottom) or "0" (the whole frame)."""
    header = encode_golomb(0, 7, 0) + f"{number % gop_size:06b}" + field
    header += encode_golomb(number // gop_size % 2) + "00" if is_idr else "0"
    samples = bytes([FIRST_LUMA + number % 200] * 256 + [128] * 128)
    payload = pack_bits(header + encode_golomb(0, 25)) + samples
    if field == "0":
        payload += pack_bits(encode_golomb(25)) + samples
    delimiter = build_nal_unit(0x09, b"\xf0")
    return delimiter + build_parameter_sets() * is_idr + build_nal_unit(0x65 if is_idr else 0x61, payload + b"\x80")


def write_field_coded(path, frame_count, layout="field per packet", gop_size=12):
    """Write 25 fps video. `layout` may also be "frame per packet", or "adaptive": every third frame is coded whole."""
    packets = []  # (data, pts in fields, duration in fields)
    for number in range(frame_count):
        is_idr = number % gop_size == 0
        top, bottom = build_picture(number, "10", is_idr, gop_size), build_picture(number, "11", False, gop_size)
        if layout == "adaptive" and number % 3 == 0:
            packets.append((build_picture(number, "0", is_idr, gop_size), 2 * number, 2))
        elif layout == "frame per packet":
            packets.append((top + bottom, 2 * number, 2))
        else:
            packets += [(top, 2 * number, 1), (bottom, 2 * number + 1, 1)]
    bare_stream = io.BytesIO(b"".join(data for data, _, _ in packets[:8]))
    with av.open(bare_stream, format="h264") as template, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(template.streams.video[0])
        for data, pts, duration in packets:
            packet = av.Packet(data)
            packet.pts, packet.dts, packet.duration, packet.time_base = pts, pts, duration, Fraction(1, 50)
            packet.stream, packet.is_keyframe = stream, pts % (2 * gop_size) == 0
            container.mux(packet)
    return path
