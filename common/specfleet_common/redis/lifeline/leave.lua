-- Removes a member, and for `stopped_ttl_s` leaves word that it was stopped in order.
local members, member, inbox = unpack(KEYS)
local name, stopped_ttl_s = unpack(ARGV)
redis.call('DEL', member, inbox)
redis.call('SREM', members, name)
-- Its record is not missing because it was cut off.
redis.call('HDEL', lifeline(name).key, 'mended_ms')
if stopped_ttl_s ~= '0' then redis.call('SET', member .. ':stopped', 1, 'EX', stopped_ttl_s) end
