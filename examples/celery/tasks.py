"""Celery tasks of which at most two run at once, however many workers there are.

Usage: celery --workdir examples/celery -A tasks worker
"""

import os
import time

from celery import Celery
from redis_semaphore_native import Client

URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")

app = Celery("tasks", broker=URL, backend=URL)
# Each forked worker opens connections of its own.
exports = Client(URL).semaphore("semaphore:example:exports", limit=2)


# The soft limit raises in the wait or in the block. Either way the task then holds nothing.
@app.task(bind=True, soft_time_limit=600)
def export(task, seconds):
    with exports.hold(label=task.request.id):
        began = time.time()
        time.sleep(seconds)
        return began, time.time()
