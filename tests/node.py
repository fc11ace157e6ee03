"""A Ray worker node on loopback, where `ray start --address` refuses to make one. It takes `RayParams` as JSON."""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
    Node(RayParams(**json.loads(sys.argv[1]), **ports, include_log_monitor=False), head=False)
    print("started", flush=True)
    signal.pause()
