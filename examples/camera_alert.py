"""Watches a camera, on a Jetson Orin or anything else, and says when the answer to a question turns to yes.

python camera_alert.py 0 "Is there a person?"
python camera_alert.py rtsp://user:password@camera/live "Is the gate open?"
"""

import sys

import llamavision as lv

source, question = sys.argv[1:]
camera = int(source) if source.isdecimal() else source
alerting = False

with lv.load() as model:
    for seen in model.watch(camera, f"{question} Answer yes or no.", options=["yes", "no"]):
        assert seen.scores is not None  # it is None only without options=
        chance = seen.scores["yes"]
        # Two thresholds, so that a score that hovers around one does not raise an alert on every frame.
        if not alerting and chance > 0.7:
            print(f"{seen.time:.1f} s: ALERT ({chance:.0%})", flush=True)
            alerting = True
        elif alerting and chance < 0.3:
            print(f"{seen.time:.1f} s: clear", flush=True)
            alerting = False
