-- Sets the strikes of an entry that the caller owns.
local lane, group, owner, entry, strikes = KEYS[1], unpack(ARGV)
if redis.pcall('XPENDING', lane, group, entry, entry, 1, owner)[1] then
  redis.call('XCLAIM', lane, group, owner, 0, entry, 'RETRYCOUNT', tonumber(strikes) + 1, 'JUSTID')
end
