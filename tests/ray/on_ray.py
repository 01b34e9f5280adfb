"""Runs Generate and Embed on a Ray of its own, and pickles the results.

python on_ray.py MODEL EMBEDDER FOLDER OUTPUT
"""

import os
import pickle
import sys
import time
from pathlib import Path

import ray

from llamavision.ray import Embed, Generate


class Traced(Generate):
    def __call__(self, batch):
        # Neither worker starts until both have work, or the quicker one might do it all.
        (meeting / str(os.getpid())).touch()
        while len(list(meeting.iterdir())) < 2:
            time.sleep(0.01)
        return super().__call__(batch) | {"worker": [f"{os.getpid()} {id(self._model)}"] * len(batch["path"])}


if __name__ == "__main__":
    model, embedder, folder, output = sys.argv[1:]
    meeting = Path(output).with_name("meeting")
    meeting.mkdir()
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    rows = [{"path": path.name, "image": path.read_bytes()} for path in Path(folder).iterdir()]
    answers = ray.data.from_items(rows, override_num_blocks=6).map_batches(
        Traced,
        fn_constructor_kwargs={"prompt": "What?", "model": model, "max_tokens": 4},
        compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
        batch_size=2,
        num_cpus=1,
    )
    answered = answers.take_all()
    vectors = ray.data.read_binary_files(folder, include_paths=True).map_batches(
        Embed,
        fn_constructor_kwargs={"model": embedder, "image_column": "bytes"},
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=4,
        num_cpus=1,
    )
    batches = list(vectors.drop_columns(["bytes"]).iter_batches(batch_size=5))
    Path(output).write_bytes(pickle.dumps((answered, batches)))
    ray.shutdown()
