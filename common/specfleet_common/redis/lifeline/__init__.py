"""Lifelines: how the fleet learns of a member's death from its lost connection.

Redis tells nobody that a connection has closed, short of CLIENT LIST, which an ACL may forbid. But
it drops the commands that the connection had queued. So each member keeps some seconds of "write
the time; wait" queued on a connection, and Redis works through them however slow the member is.
The beats stop when the socket closes. `holder.py` queues them, and `rules.lua` reads them.
"""
