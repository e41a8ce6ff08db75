"""`python -m cs_scaling.train.probe` prints the accelerators that JAX finds, so that a launcher need not hold them."""

import json
import sys

import jax

if __name__ == "__main__":
    device = jax.local_devices()[0]
    found = {
        "platform": device.platform,
        "name": device.device_kind,
        "count": jax.device_count(),
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit", 0),
    }
    json.dump(found, sys.stdout)
