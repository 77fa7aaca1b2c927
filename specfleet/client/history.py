"""Notices that the events a reader has had are no longer those in Redis."""

from collections.abc import Mapping

from specfleet_common.protocol.checksum import checksum


class History:
    """Follows one result's checksums.

    After a failover, event 8 may belong to a second writing, which split the tokens otherwise
    than the seven that were read. A reader whose connection was idle gets no other sign of that.
    """

    def __init__(self) -> None:
        self._last = ""
        self._misfit = ""
        self._can_check = True

    def rewind(self) -> None:
        self._last = ""

    def ends_with(self, fields: Mapping[str, str]) -> bool:
        return fields.get("crc", "") == self._last

    def extend(self, fields: Mapping[str, str]) -> bool:
        """Adds the next event, unless it follows other events than ours."""
        crc = fields.get("crc", "")
        if self._can_check and self._last and crc and crc != checksum(self._last, fields):
            if crc != self._misfit:
                self._misfit = crc
                return False
            self._can_check = False  # it fits no second reading, so its writer sums otherwise
        self._last = crc
        return True
