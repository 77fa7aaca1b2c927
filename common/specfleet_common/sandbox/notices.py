"""The one-byte notices about a child, which go from it to the fork server and on to its owner."""

import signal

# A call that has used this much CPU time is slow, and each further such time is a tick.
TICK_S = 0.025

TICK = int(signal.SIGPROF)  # a signal's handler writes its number
FINISHED = 255  # the call that ticked has returned

# Why a child ended.
OUT_OF_TIME = 254
OUT_OF_MEMORY = 253
CRASHED = 252
