"""Agreement with TensorFlow's own code. It needs tensorflow-cpu: see docs/development.md."""

import json
import subprocess
from pathlib import Path

import tensorflow as tf

CARGO_RUN = ["cargo", "run", "--quiet", "--release", "--example"]


def test_tensorflow_reads_our_topology(tmp_path):
    subprocess.run(
        ["tpusim", "describe", "v4-32", "--topology-proto", tmp_path / "proto"], check=True
    )
    topology = tf.tpu.experimental.Topology(serialized=(tmp_path / "proto").read_bytes())
    assert (topology.mesh_shape.tolist(), topology.num_tasks) == ([2, 2, 4, 1], 4)
    assert topology.device_coordinates[1, 2].tolist() == [0, 1, 1, 0]


def test_device_assignments_agree():
    cases = subprocess.check_output([*CARGO_RUN, "assignments"], text=True).splitlines()
    assert len(cases) == 2000
    for case in map(json.loads, cases):
        topology = tf.tpu.experimental.Topology(serialized=bytes(case["topology"]))
        try:
            theirs = tf.tpu.experimental.DeviceAssignment.build(
                topology, case["shape"], case["stride"], case["replicas"]
            ).core_assignment.tolist()
        except ValueError:
            theirs = None
        assert case["cores"] == theirs, (topology.mesh_shape, case["shape"], case["stride"])


def test_our_structs_have_the_layout_of_pjrts_headers():
    assertions = subprocess.check_output([*CARGO_RUN, "layout_asserts"])
    include = Path(tf.__file__).with_name("include")
    subprocess.run(
        ["c++", "-fsyntax-only", "-xc++", "-", "-I", include], input=assertions, check=True
    )
