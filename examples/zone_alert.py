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
camera = int(source) if source.isdecimal() else source

with lv.load() as model:
    for event in model.watch(camera, extract=Doorstep, region=zone).events():
        if event.end is not None:
            print(f"{event.name} ended after {event.end - event.start:.0f} s", flush=True)
        elif event.name == "person" and event.frame is not None and event.whole_frame is not None:
            name = f"{datetime.fromtimestamp(event.timestamp):%Y%m%d-%H%M%S}.jpg"
            Image.fromarray(event.whole_frame).save(name)
            what = model.generate("What is the person doing?", event.frame, detail="low", max_tokens=30)
            print(f"ALERT {name}: {what.text}", flush=True)
        else:
            print(f"ALERT: {event.name}", flush=True)  # a parcel has come, or the camera is offline
