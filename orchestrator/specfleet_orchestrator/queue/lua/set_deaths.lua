-- Sets how many owners have died of an entry that the caller owns.
local lane, group, owner, entry, deaths = KEYS[1], unpack(ARGV)
if redis.pcall('XPENDING', lane, group, entry, entry, 1, owner)[1] then
  redis.call('XCLAIM', lane, group, owner, 0, entry, 'RETRYCOUNT', tonumber(deaths) + 1, 'JUSTID')
end
