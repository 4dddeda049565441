"""Reads back what wandb wrote offline: protobuf records in a LevelDB log."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST_PART = 1, 4


def records(data):
    offset, payload = HEADER, b""
    while offset + HEADER <= len(data):
        if BLOCK - offset % BLOCK < HEADER:
            offset += BLOCK - offset % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + HEADER : offset + HEADER + length]
        offset += HEADER + length
        if kind in (WHOLE, LAST_PART):
            yield Record.FromString(payload)
            payload = b""


def history(folder):
    (log,) = folder.glob("wandb/offline-*/*.wandb")
    return [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records(log.read_bytes())
        if record.HasField("history")
    ]
