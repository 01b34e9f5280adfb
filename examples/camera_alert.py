"""Watches a camera, on a Jetson Orin or anything else, and says when the answer to a question turns to yes.

python camera_alert.py 0 "Is there a person?"
python camera_alert.py rtsp://user:password@camera/live "Is the gate open?"
"""

import sys

import llamavision as lv

source, question = sys.argv[1:]
camera = int(source) if source.isdecimal() else source

with lv.load() as model:
    for event in model.watch(camera, f"{question} Answer yes or no.", options=["yes", "no"]).events():
        match event.name, event.end:
            case "yes", None:
                print(f"{event.start:.1f} s: ALERT ({event.confidence:.0%})", flush=True)
            case "yes", end:
                print(f"{end:.1f} s: clear", flush=True)
            case "offline", None:
                print(f"{event.start:.1f} s: the camera is lost", flush=True)
            case "offline", end:
                print(f"{end:.1f} s: the camera is back", flush=True)
