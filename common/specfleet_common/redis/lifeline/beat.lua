-- Writes the time in a member's lifeline.
local name, connection, is_fed, ttl_s = unpack(ARGV)
local line = lifeline(name)
-- Redis may not know yet that the member has given a connection up.
if tonumber(connection) < line.connection then return end

if line.is_silent or line.is_lost or tonumber(connection) > line.connection then mend(line) end
local at = string.format('%d', now_ms)
redis.call('HSET', line.key, 'beat_ms', at, 'is_fed', is_fed, 'connection', connection)
redis.call('EXPIRE', line.key, ttl_s)
