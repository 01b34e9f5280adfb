"""Maps HDR pixels to sRGB, which is what models were trained on.

The transfer functions are those of BT.2100, and the level of white is that of BT.2408.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Transfer functions and primaries go by their numbers in H.273, which video, AVIF, HEIC and PNG share.
_PQ, _HLG = 16, 18
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12
_CHROMATICITIES = {
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)

_WHITE_NITS, _PQ_PEAK_NITS, _HLG_PEAK_NITS = 203, 10_000, 1000
_HLG_GAMMA = 1.2
# Light up to this fraction of white is kept as it is. Brighter light is compressed into the rest of the
# range, so white becomes 231 of 255 and highlights lie above it.
_KNEE = 0.6

_SRGB_STEPS = (1 << 14) - 1
_BAND_PIXELS = 1 << 15  # few enough to stay in the processor's cache


@dataclass(frozen=True)
class HdrFormat:
    transfer: int
    primaries: int


def hdr_format(transfer: int, primaries: int) -> HdrFormat | None:
    """Returns None for SDR. HDR whose primaries are unstated or unknown is taken to use BT.2020's."""
    if transfer not in (_PQ, _HLG):
        return None
    return HdrFormat(transfer, primaries if primaries in _CHROMATICITIES else _BT2020)


def tone_map(signal: NDArray[Any], hdr: HdrFormat) -> NDArray[np.uint8]:
    """`signal` is full-range RGB of (height, width, 3), in 8 or 16 bits."""
    linear, encoded = _linear_table(hdr.transfer, np.iinfo(signal.dtype).max), _srgb_table()
    to_xyz = _to_xyz(_BT709)
    to_bt709 = np.linalg.solve(to_xyz, _to_xyz(hdr.primaries)).astype(np.float32)
    result = np.empty(signal.shape, np.uint8)
    rows = max(1, _BAND_PIXELS // signal.shape[1])
    for top in range(0, len(signal), rows):
        planes = linear.take(signal[top : top + rows].transpose(2, 0, 1), mode="clip")
        # einsum runs on this thread, whereas a matrix product would wake BLAS's threads.
        light = np.einsum("ij,jhw->ihw", to_bt709, planes)
        np.maximum(light, 0, out=light)
        if hdr.transfer == _HLG:  # HLG holds the scene's light, to which a display adds contrast
            luminance = np.einsum("j,jhw->hw", to_xyz[1].astype(np.float32), light)
            light *= luminance ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
        light *= _roll_off(light.max(axis=0)) * _SRGB_STEPS
        for channel, plane in enumerate(light):
            result[top : top + rows, :, channel] = encoded.take(plane.astype(np.intp), mode="clip")
    return result


def _roll_off(brightest: NDArray[np.float32]) -> NDArray[np.float32]:
    """The gain that keeps a pixel's brightest channel below 1. All channels get it, to keep the hue."""
    level = np.maximum(brightest, _KNEE)
    return np.asarray((1 - (1 - _KNEE) ** 2 / (level + 1 - 2 * _KNEE)) / level, np.float32)


@cache
def _linear_table(transfer: int, top: int) -> NDArray[np.float32]:
    """Maps each signal level to linear light, in which 1 is white for PQ and the scene's peak for HLG."""
    signal = np.linspace(0, 1, top + 1)
    if transfer == _HLG:
        high = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, high).astype(np.float32)
    root = signal ** (32 / 2523)
    light = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return np.asarray(light * _PQ_PEAK_NITS / _WHITE_NITS, np.float32)


@cache
def _srgb_table() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _SRGB_STEPS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal), np.uint8)


def _to_xyz(primaries: int) -> NDArray[np.float64]:
    points = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_CHROMATICITIES[primaries], _D65)]).T
    colours, white = points[:, :3], points[:, 3]
    return np.asarray(colours * np.linalg.solve(colours, white), np.float64)
