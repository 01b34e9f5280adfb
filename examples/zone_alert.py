"""Watches one zone of a camera, and saves a picture when someone arrives there.

python zone_alert.py csi://0 400 200 900 720

The numbers are the zone's left, top, right and bottom, in pixels.
"""

import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from PIL import Image

import llamavision as lv


@dataclass
class Doorstep:
    person: Annotated[bool, "Is there a person?"]
    parcel: Annotated[bool, "Is there a cardboard box?"]


source, zone = sys.argv[1], [int(edge) for edge in sys.argv[2:]]
occupied = False

with lv.load() as model:
    for seen in model.watch(int(source) if source.isdecimal() else source, extract=Doorstep, region=zone):
        assert seen.extraction is not None  # it is None only without extract=
        doorstep, confidence = seen.extraction.value, seen.extraction.confidence
        # An unsure answer changes nothing, so the alert does not flicker.
        if doorstep.person == occupied or confidence["person"] < 0.7:
            continue
        occupied = doorstep.person
        if occupied:
            Image.fromarray(seen.whole_frame).save(name := f"{datetime.now():%Y%m%d-%H%M%S}.jpg")
            what = model.generate("What is the person doing?", seen.frame, detail="low", max_tokens=30)
            print(f"ALERT {name}: {what.text}", flush=True)
        else:
            print("Gone, and left a parcel" if doorstep.parcel else "Gone", flush=True)
