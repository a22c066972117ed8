import json

from syncline.pipeline.graph import Task
from syncline.pipeline.timeline import Event, write_timeline


def test_each_rank_is_a_named_track_in_microseconds_from_the_first_event(tmp_path):
    path = tmp_path / "new" / "timeline.json"
    first = [Event(Task("forward", 0, 3), 100.0, 100.25), Event(Task("optimize", 0), 101.0, 101.5)]
    write_timeline(path, [first, [Event(Task("forward", 1, 3), 100.25, 100.75)]])

    records = json.loads(path.read_text())["traceEvents"]
    tracks = {record["tid"]: record["args"]["name"] for record in records if record["ph"] == "M"}
    slices = [record for record in records if record["ph"] == "X"]
    assert [(tracks[each["tid"]], each["name"], each["ts"], each["dur"]) for each in slices] == [
        ("rank 0", "forward 3", 0, 250_000),
        ("rank 0", "optimize", 1_000_000, 500_000),
        ("rank 1", "forward 3", 250_000, 500_000),
    ]
    assert slices[2]["args"] == {"stage": 1, "micro_batch": 3}
