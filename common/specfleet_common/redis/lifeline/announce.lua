-- Renews a member's record.
local members, member = unpack(KEYS)
local name, record, ttl_ms = unpack(ARGV)
redis.call('SET', member, record, 'PX', ttl_ms)
redis.call('SADD', members, name)
-- The set lasts as long as its longest-lived member.
if redis.call('PTTL', members) < tonumber(ttl_ms) then redis.call('PEXPIRE', members, ttl_ms) end

-- The member is alive, so only its lifeline has failed. Until that beats again, its lease decides.
local line = lifeline(name)
if line.is_silent or line.is_lost then
  mend(line)
  redis.call('HSET', line.key, 'is_fed', 0)
end
