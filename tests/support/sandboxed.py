"""Functions for a sandbox's children to run. The module is light, since they import it."""

import ctypes
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from specfleet_common.errors import too_large


def is_gone(pid):
    """For the test's own process."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def write(source, log_file, _compiler):
    with Path(log_file).open("a") as file:
        print(source, file=file)
    return source


def num_matchers(matchers):
    return len(matchers._held)


def add(served, number):
    served.append(number)
    return served


def pid(_):
    return os.getpid()


def refuse(_):
    raise too_large("field", "is large")


def spin(_, pid_file=None):
    if pid_file:
        Path(pid_file).write_text(str(os.getpid()))
    sum(range(2**62))  # in C, where no handler of a signal runs


def work(_, cpu_s):
    end = time.process_time() + cpu_s
    while time.process_time() < end:
        re.fullmatch("(a|b)*", "ab" * 1000)
    return "worked"


def sleep(_, seconds):
    time.sleep(seconds)
    return "slept"


def fill(served, num_bytes):
    served.append(b"x" * num_bytes)


def crash(_):
    ctypes.string_at(0)
