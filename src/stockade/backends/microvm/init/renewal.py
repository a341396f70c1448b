"""Makes a restored VM differ from its snapshot, and so from every other clone of it."""

import fcntl
import os
import struct
import time

_RNDADDENTROPY = 0x4008_5203
_RNDRESEEDCRNG = 0x5207


def renew(entropy: bytes, now: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, now)
    device = os.open("/dev/urandom", os.O_WRONLY)
    try:
        fcntl.ioctl(device, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
        # Otherwise the new entropy would wait in the pool for up to a minute.
        fcntl.ioctl(device, _RNDRESEEDCRNG)
    finally:
        os.close(device)
